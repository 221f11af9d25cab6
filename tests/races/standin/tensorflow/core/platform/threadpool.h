// A pool whose locks the sanitizer can see. Like TensorFlow's, it runs a task at once if its queue is full.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace tensorflow::thread {

class ThreadPool {
 public:
  explicit ThreadPool(int count) {
    while (count--) threads_.emplace_back([this] { Serve(); });
  }
  ~ThreadPool() {
    std::unique_lock lock(mutex_);
    tasks_.resize(tasks_.size() + threads_.size());  // An empty task ends a thread.
    lock.unlock();
    changed_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  int NumThreads() const { return threads_.size(); }

  void Schedule(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    if (tasks_.size() >= 2 * threads_.size()) return lock.unlock(), task();
    tasks_.push_back(std::move(task));
    changed_.notify_one();
  }

 private:
  void Serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return !tasks_.empty(); });
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      if (!task) return;
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
};

}  // namespace tensorflow::thread
