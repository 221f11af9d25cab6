#pragma once

#include <string>

namespace ipu {

// Has Python warn of a function that keeps falling back, given its tally. Waits a little for that, if it can.
void WarnOfFallbacks(std::string tally);

}  // namespace ipu
