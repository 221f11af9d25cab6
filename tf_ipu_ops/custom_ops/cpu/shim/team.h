// The threads that run one kernel: its caller, and helpers borrowed from TensorFlow's intra-op pool.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>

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
    board.first = board.posted;
    board.posted += chunks;
    while (board.helpers < std::min<int64_t>(chunks, pool_->NumThreads()) - 1) {
      ++board.helpers;
      pool_->Schedule([board = board_] { board->Help(); });
    }
    while (board.RunChunk()) {
    }
    for (int spins = 0; board.done != board.posted; ++spins) Relax(spins);
  }

 private:
  struct Board {
    std::atomic<int64_t> posted{0}, claimed{0}, done{0}, helpers{0};
    std::atomic<bool> closed{false};
    // These two change only while no chunk is outstanding.
    const absl::FunctionRef<void(int64_t)>* job = nullptr;
    int64_t first = 0;

    bool RunChunk() {
      int64_t ticket = claimed;
      while (ticket < posted) {
        if (claimed.compare_exchange_weak(ticket, ticket + 1)) {
          (*job)(ticket - first);
          ++done;
          return true;
        }
      }
      return false;
    }

    void Help() {
      using Clock = std::chrono::steady_clock;
      tensorflow::port::ScopedFlushDenormal flush;
      Clock::time_point busy = Clock::now();
      for (int spins = 0; !closed; ++spins) {
        if (RunChunk() || spins == 0) busy = Clock::now(), spins = 0;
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
