#pragma once

// Marks a function that Python calls.
#define IPU_EXPORT extern "C" __attribute__((visibility("default")))
