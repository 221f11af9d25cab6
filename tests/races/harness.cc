// Drives the shim's waves, teams and keepers from several threads at once, for ThreadSanitizer.
//
// TensorFlow's binaries are not instrumented, so the sanitizer would miss their synchronization and report races that
// are none. Its pool and its tensor are therefore stood in for, and generated code by a function that it can watch.
#include <cstdio>
#include <shared_mutex>

#include "keeper.h"
#include "wave.cc"

namespace ipu {
namespace {

using tensorflow::Tensor;
using tensorflow::thread::ThreadPool;

constexpr int kCallers = 3;

void Check(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "Failed: %s\n", what);
  std::abort();
}

template <class Body>
void OnEachCaller(Body body) {
  std::vector<std::thread> callers;
  for (int caller = 0; caller < kCallers; ++caller) callers.emplace_back(body, caller);
  for (std::thread& caller : callers) caller.join();
}

void AddOne(char* const* operands, const int64_t* stride, int64_t rows, int64_t) {
  const auto* from = reinterpret_cast<const int64_t*>(operands[0]);
  for (int64_t row = 0; row < rows; ++row) reinterpret_cast<int64_t*>(operands[1])[row] = from[row * *stride] + 1;
  std::this_thread::yield();  // So that helpers get chunks on few cores too.
}

// Writes slot `from` backwards into slot `to`, through scratch, and adds two. So a chunk reads what others wrote.
Phase Reversal(int64_t rows, int64_t chunks, int64_t from, int64_t to) {
  Phase phase{};
  phase.grid = {{rows}};
  phase.unit = phase.columns = {1}, phase.panel = 1;
  phase.slabs = phase.chunks = {chunks};
  phase.block = {8}, phase.scratch = {{64}};
  const Operand scratch{~0}, source{from, {8 * (rows - 1)}, {{}, {}, {-8}}}, target{to, {}, {{}, {}, {8}}};
  phase.steps = {{0, {source, scratch}, {{-1}}}, {0, {scratch, target}, {{1}}}};
  return phase;
}

// Several kernels share one pool. Their waves have from one chunk to many more than there are threads.
void RunKernels(int threads) {
  constexpr int64_t kRows = 96, kWaves = 8;
  Plan plan;
  plan.functions = {0};
  plan.image.reset(reinterpret_cast<const char*>(&AddOne), [](const char*) {});
  ThreadPool pool(threads);
  OnEachCaller([&](int caller) {
    for (int call = 0; call < 30; ++call) {
      std::vector<std::vector<int64_t>> slots(4, std::vector<int64_t>(kRows));
      std::vector<char*> bases;
      for (auto& slot : slots) bases.push_back(reinterpret_cast<char*>(slot.data()));
      for (int64_t row = 0; row < kRows; ++row) slots[0][row] = slots[2][row] = row;
      Team team(&pool);
      for (int64_t n = 0; n < kWaves; ++n) {
        Wave wave;
        wave.phases.push_back(Reversal(kRows, 1 + (call + n * 5) % 24, n % 2, 1 - n % 2));
        wave.phases.push_back(Reversal(kRows, 1 + (caller + n) % 3, 2 + n % 2, 3 - n % 2));
        Check(SizedWave(plan, wave, nullptr).Run(bases.data(), team).ok(), "a wave runs");
        if ((call + n) % 16 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));  // Its helpers leave.
      }
      if (call % 3) team.HandOver();
      for (int64_t row = 0; row < kRows; ++row) {
        Check(slots[0][row] == row + 2 * kWaves && slots[2][row] == row + 2 * kWaves, "every chunk runs in its wave");
      }
    }
  });
}

// Keepers that last and keepers that come and go prepare from variables that are being assigned.
void KeepWeights() {
  struct {
    std::shared_mutex mutex;
    Tensor tensor{std::make_shared<int64_t>(0)};
  } variables[2];
  Keeper shared;
  OnEachCaller([&](int caller) {
    for (int call = 0; call < 20000; ++call) {
      auto& variable = variables[(call / 8 + caller) % 2];
      if (call % 11 == caller) {
        std::unique_lock lock(variable.mutex);
        if (call % 2) Keeper::Release({variable.tensor.data()});
        variable.tensor = {std::make_shared<int64_t>(call)};
      }
      if (call % 101 == 0) shared.Drop();
      std::shared_lock lock(variable.mutex);
      Keeper brief;
      Tensor result;
      const auto negate = [&](Tensor* made) {
        *made = {std::make_shared<int64_t>(-*variable.tensor.value)};
        std::this_thread::yield();
        return absl::OkStatus();
      };
      const Keeper::Key key{reinterpret_cast<int64_t>(&variable)};
      Check((call % 3 ? shared : brief).Get(key, {&variable.tensor}, negate, &result).ok(), "a weight is prepared");
      Check(*result.value == -*variable.tensor.value, "a prepared weight is current");
    }
  });
}

}  // namespace
}  // namespace ipu

int main() {
  for (int threads : {2, 3, 8, 64}) ipu::RunKernels(threads);
  ipu::KeepWeights();
  std::puts("ThreadSanitizer found no race.");
}
