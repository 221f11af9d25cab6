// The threads that run one kernel: its caller, and helpers borrowed from TensorFlow's intra-op pool.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/threadpool.h"

namespace ipu {

// Chunks are claimed, not dealt out, so the caller never waits for a helper that has not started.
// Helpers spin briefly between waves: waking a sleeping thread costs more than a small wave does.
class Team {
 public:
  using Job = absl::FunctionRef<void(int64_t phase, int64_t chunk)>;

  explicit Team(tensorflow::thread::ThreadPool* pool) : pool_(pool) {}
  ~Team() {
    if (board_) board_->closed = true;
  }

  int64_t threads() const { return pool_ ? pool_->NumThreads() : 1; }

  // For a team that no other op is about to follow. If such teams have been coming in quick succession, its helpers
  // stay for the next one, as they do between waves.
  void HandOver() {
    if (!board_) return;
    std::lock_guard lock(bench().mutex);
    const Clock::time_point last = std::exchange(bench().last_end, Clock::now());
    if (start_ - last < kPatience) bench().board.swap(board_), bench().pool = pool_;
  }

  // Runs `counts[phase]` chunks of each phase.
  void Run(absl::Span<const int64_t> counts, Job job) {
    int64_t total = 0;
    for (int64_t count : counts) total += count;
    const int64_t members = std::min(total, threads());
    if (members <= 1) {
      for (size_t phase = 0; phase < counts.size(); ++phase) {
        for (int64_t chunk = 0; chunk < counts[phase]; ++chunk) job(phase, chunk);
      }
      return;
    }
    if (!board_) Assemble();
    Board& board = *board_;
    board.Post(counts, total, members, &job);
    for (int64_t member = 1; member < members; ++member) {
      // A full pool runs the helper here and now, and it has left again by the next turn.
      if (board.queues[member].manned.exchange(true)) continue;
      pool_->Schedule([board = board_, member] { board->Help(member); });
    }
    board.Work(0);
    for (int spins = 0; board.unfinished != 0; ++spins) Relax(spins);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kPatience = std::chrono::microseconds(300);

  // A member's own chunks. It meets the same rows in every wave, and finds them in its cache.
  struct alignas(64) Queue {
    std::atomic<uint64_t> range{0};  // The first of them in `chunks`, and in the upper half the end.
    std::atomic<bool> manned{false};

    // Its owner takes from the front, and the others from the back.
    int64_t Claim(bool is_owner) {
      for (uint64_t seen = range; static_cast<uint32_t>(seen) != seen >> 32;) {
        if (!range.compare_exchange_weak(seen, is_owner ? seen + 1 : seen - (uint64_t{1} << 32))) continue;
        return is_owner ? static_cast<uint32_t>(seen) : (seen >> 32) - 1;
      }
      return -1;
    }
  };

  struct Board {
    explicit Board(int64_t threads) : queues(threads) {}

    std::vector<Queue> queues;
    // These change only while no chunk is outstanding, and are read only by one who has claimed a chunk.
    const Job* job = nullptr;
    std::vector<std::pair<int64_t, int64_t>> chunks;
    alignas(64) std::atomic<int64_t> unfinished{0};
    alignas(64) std::atomic<int64_t> waves{0};
    std::atomic<bool> closed{false};

    // Each phase is spread evenly. Where it has fewer chunks than there are members, the next goes on from there.
    void Post(absl::Span<const int64_t> counts, int64_t total, int64_t members, const Job* work) {
      job = work;
      chunks.clear();
      absl::InlinedVector<uint64_t, 64> ends;
      for (int64_t member = 0; member < members; ++member) {
        int64_t turn = 0;
        for (size_t phase = 0; phase < counts.size(); ++phase) {
          const int64_t count = counts[phase], place = (member + members - turn) % members;
          const int64_t first = count < members ? place : member * count / members;
          const int64_t end = count < members ? std::min(place + 1, count) : (member + 1) * count / members;
          for (int64_t chunk = first; chunk < end; ++chunk) chunks.emplace_back(phase, chunk);
          if (count < members) turn = (turn + count) % members;
        }
        ends.push_back(chunks.size());
      }
      unfinished = total;
      for (int64_t member = 0; member < members; ++member) {
        queues[member].range.store((member ? ends[member - 1] : 0) | ends[member] << 32, std::memory_order_release);
      }
      ++waves;
    }

    void Work(int64_t member) {
      for (size_t offset = 0; offset < queues.size() && unfinished != 0; ++offset) {
        Queue& queue = queues[(member + offset) % queues.size()];
        int64_t done = 0;
        for (int64_t index; (index = queue.Claim(offset == 0)) >= 0; ++done) {
          (*job)(chunks[index].first, chunks[index].second);
        }
        if (done) unfinished -= done;
      }
    }

    void Help(int64_t member) {
      tensorflow::port::ScopedFlushDenormal flush;
      Clock::time_point busy = Clock::now();
      for (int64_t spins = 0, seen = 0; !closed; ++spins) {
        if (const int64_t wave = waves; wave != seen) {
          seen = wave;
          Work(member);
          busy = Clock::now(), spins = 0;
        }
        if (Clock::now() - busy > kPatience) break;
        Relax(spins);
      }
      queues[member].manned = false;
    }
  };

  // Where a team leaves its helpers for the next.
  struct Bench {
    std::mutex mutex;
    std::shared_ptr<Board> board;
    tensorflow::thread::ThreadPool* pool = nullptr;
    Clock::time_point last_end;
  };

  static Bench& bench() {
    static Bench& one = *new Bench;  // Never destroyed: ops may outlive static objects.
    return one;
  }

  void Assemble() {
    start_ = Clock::now();
    std::unique_lock lock(bench().mutex);
    const std::shared_ptr<Board>& left = bench().board;
    if (left && bench().pool == pool_ && static_cast<int64_t>(left->queues.size()) == threads()) {
      board_.swap(bench().board);
    }
    lock.unlock();
    if (!board_) board_ = std::make_shared<Board>(threads());
  }

  static void Relax(int64_t spins) {
    if (spins > 1000) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  tensorflow::thread::ThreadPool* const pool_;
  std::shared_ptr<Board> board_;
  Clock::time_point start_;
};

}  // namespace ipu
