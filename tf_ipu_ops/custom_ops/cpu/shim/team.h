// The threads that run one kernel: its caller, and helpers borrowed from TensorFlow's intra-op pool.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/threadpool.h"

namespace ipu {

// Chunks are claimed, not dealt out, so the caller never waits for a helper that has not started.
// Helpers spin briefly between phases: waking a sleeping thread costs more than a small phase does.
class Team {
 public:
  explicit Team(tensorflow::thread::ThreadPool* pool) : pool_(pool) {}
  ~Team() {
    if (board_) board_->closed = true;
  }

  void Run(int64_t chunks, absl::FunctionRef<void(int64_t)> job) {
    if (chunks == 1 || pool_ == nullptr) {
      for (int64_t chunk = 0; chunk < chunks; ++chunk) job(chunk);
      return;
    }
    if (!board_) board_ = std::make_shared<Board>();
    Board& board = *board_;
    board.job = &job;
    board.members = std::min<int64_t>(chunks, pool_->NumThreads());
    board.taken = std::vector<std::atomic<bool>>(chunks);
    board.posted += chunks;
    // Counted beforehand: a full pool runs the helper here and now, and it has left again by the next turn.
    for (int64_t missing = board.members - 1 - board.helpers; missing > 0; --missing) {
      pool_->Schedule([board = board_, member = ++board.helpers] { board->Help(member); });
    }
    while (board.RunChunk(0)) {
    }
    for (int spins = 0; board.done != board.posted; ++spins) Relax(spins);
  }

 private:
  struct Board {
    std::atomic<int64_t> posted{0}, claimed{0}, done{0}, helpers{0};
    std::atomic<bool> closed{false};
    // These change only while no chunk is outstanding.
    const absl::FunctionRef<void(int64_t)>* job = nullptr;
    int64_t members = 1;
    std::vector<std::atomic<bool>> taken;

    // A ticket is the right to one chunk. Each member starts on its own stretch of them, so that it
    // meets the same rows in every phase and finds them in its cache, and then helps with the others.
    bool RunChunk(int64_t member) {
      int64_t ticket = claimed;
      while (ticket < posted) {
        if (!claimed.compare_exchange_weak(ticket, ticket + 1)) continue;
        const int64_t count = taken.size();
        int64_t chunk = member % members * count / members;
        while (taken[chunk] || taken[chunk].exchange(true)) chunk = (chunk + 1) % count;
        (*job)(chunk);
        ++done;
        return true;
      }
      return false;
    }

    void Help(int64_t member) {
      using Clock = std::chrono::steady_clock;
      tensorflow::port::ScopedFlushDenormal flush;
      Clock::time_point busy = Clock::now();
      for (int spins = 0; !closed; ++spins) {
        if (RunChunk(member) || spins == 0) busy = Clock::now(), spins = 0;
        if (Clock::now() - busy > std::chrono::microseconds(300)) break;
        Relax(spins);
      }
      --helpers;
    }
  };

  static void Relax(int spins) {
    if (spins > 1000) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  tensorflow::thread::ThreadPool* const pool_;
  std::shared_ptr<Board> board_;
};

}  // namespace ipu
