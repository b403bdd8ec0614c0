// ProcessGroupNCCL's handling of communicators, streams, groups of calls and aborts.
#pragma once

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "communicator.h"

namespace sim {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<Tensor>;

class NcclWork final : public c10d::Work {
 public:
  // Ends with what `stream` has been given so far.
  NcclWork(c10::Stream stream, Tensors inputs, Tensors outputs)
      : stream_(stream),
        end_(timeline.record(stream)),
        kept_(std::move(inputs)),
        outputs_(std::move(outputs)),
        future_(
            c10::make_intrusive<c10::ivalue::Future>(
                c10::ListType::ofTensors(), std::vector{stream.device()})) {
    kept_.insert(kept_.end(), outputs_.begin(), outputs_.end());
    c10::StreamGuard guard(stream);
    future_->markCompleted(outputs_);
  }

  // If nobody waited, PyTorch's watchdog keeps the tensors until the kernel has ended.
  ~NcclWork() override {
    for (const Tensor& tensor : kept_)
      gpu_allocator.recordStream(tensor.storage().data_ptr(), stream_);
  }

  bool blocks_host = false;

  bool isCompleted() override { return timeline.query(end_); }
  bool isSuccess() const override { return true; }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  void blockCurrentStream() override { synchronize(); }

  void synchronize() override {
    timeline.wait(current_stream(stream_.device()), end_);
    Tensors released;
    std::lock_guard lock(mutex_);
    released.swap(kept_);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (timeout == kNoTimeout && !blocks_host) return true;
    const auto start = Time::now();
    Lock lock;
    timeline.block_until(lock, [&] {
      if (timeline.query(end_)) return true;
      TORCH_CHECK_WITH(
          DistBackendError, timeout == kNoTimeout || Time::now() - start < timeout,
          "The collective operation ran for ", timeout.count(), " milliseconds before timing out.");
      return false;
    });
    return true;
  }

 private:
  c10::Stream stream_;
  Clock end_;
  Tensors kept_, outputs_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

struct NcclConfig {
  static constexpr int kUnset = std::numeric_limits<int>::min();
  int blocking = kUnset;
};

struct NcclOptions : c10d::Backend::Options {
  explicit NcclOptions(bool high_priority = false)
      : Options("nccl", 10min), is_high_priority_stream(high_priority) {}

  bool is_high_priority_stream;
  NcclConfig config;
};

class NcclBackend : public c10d::Backend {
 public:
  const c10::intrusive_ptr<NcclOptions> options;

  NcclBackend(
      c10::intrusive_ptr<c10d::Store> store, int rank, int size,
      c10::intrusive_ptr<NcclOptions> options)
      : Backend(rank, size), options(std::move(options)), store_(std::move(store)) {}

  ~NcclBackend() override {
    for (auto& [key, communicator] : communicators_) communicator->aborted = true;
  }

  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options; }
  void setTimeout(std::chrono::milliseconds timeout) override { options->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return submitted_; }
  bool supportsCoalescing() const override { return true; }
  c10d::ErrorType getError() override { return c10d::ErrorType::SUCCESS; }

  void eagerConnectSingleDevice(at::Device device) override {
    eager_ = true;
    Communicator& made = communicator(cuda_device(device.index()), std::nullopt);
    if (made.blocking) made.await_members();
  }

  bool is_initialized() {
    Lock lock;
    return !communicators_.empty();
  }

  // ncclCommAbort ends its own kernels, and then frees memory, which waits for the whole device. So
  // it hangs behind another communicator's stuck kernel until that is aborted too. A group of calls
  // doesn't help: it belongs to one thread, and PyTorch aborts on another.
  void abort() override {
    Clock device_work;
    {
      Lock lock;
      for (auto& [key, communicator] : communicators_) {
        communicator->aborted = true;
        device_work.merge(timeline.record_device(communicator->stream.device_index()));
      }
    }
    await(device_work, "abort");
  }

  void shutdown() override {
    Lock lock;
    const Clock own_work = launched_;
    lock.unlock();
    await(own_work, "shutdown");
    lock.lock();
    for (auto& [key, communicator] : communicators_) communicator->aborted = true;
  }

  static void group_start() { group_depth_++; }

  static void group_end() {
    TORCH_CHECK_WITH(
        DistBackendError, group_depth_ > 0,
        "NCCL error: invalid usage. ncclGroupEnd: not in a group call on this thread.");
    if (--group_depth_) return;
    for (Batch& batch : std::exchange(batches_, {})) batch.backend->launch(batch);
  }

  void startCoalescing() override {
    coalesced_.emplace();
    group_start();
  }

  WorkPtr endCoalescing() override {
    TORCH_CHECK(coalesced_, "Coalescing was not started.");
    Coalesced all = *std::exchange(coalesced_, std::nullopt);
    group_end();
    if (!all.stream || !all.async) return nullptr;
    return c10::make_intrusive<NcclWork>(*all.stream, std::move(all.tensors), Tensors());
  }

 protected:
  // Without `async` the kernel goes on the caller's stream, and there is no Work.
  WorkPtr submit(std::vector<Operation> operations, Tensors inputs, Tensors outputs, bool async) {
    const c10::Device device = (inputs.empty() ? outputs : inputs).at(0).device();
    Communicator& chosen = choose_communicator(device, operations);
    chosen.check_usable();
    chosen.await_members();
    const c10::Stream stream = async ? chosen.stream : current_stream(device);
    timeline.wait(stream, timeline.record(current_stream(device)));
    submitted_++;

    group_start();
    auto batch = std::ranges::find(batches_, &chosen, &Batch::communicator);
    if (batch == batches_.end()) batch = batches_.insert(batch, {this, &chosen, stream});
    batch->operations.insert(batch->operations.end(), operations.begin(), operations.end());
    group_end();

    if (coalesced_) {
      coalesced_->stream = stream;
      coalesced_->async = async;
      for (const Tensors& some : {inputs, outputs}) {
        coalesced_->tensors.insert(coalesced_->tensors.end(), some.begin(), some.end());
      }
      if (operations[0].point_to_point) return nullptr;
    }
    if (!async) return nullptr;
    return c10::make_intrusive<NcclWork>(stream, std::move(inputs), std::move(outputs));
  }

 private:
  // What one communicator launches when this thread's outermost group of calls ends.
  struct Batch {
    NcclBackend* backend;
    Communicator* communicator;
    c10::Stream stream;
    std::vector<Operation> operations;
  };

  struct Coalesced {
    std::optional<c10::Stream> stream;
    bool async = false;
    Tensors tensors;
  };

  // A lone send or receive gets a communicator for its two ranks, unless the group's is eager.
  Communicator& choose_communicator(c10::Device device, std::vector<Operation>& operations) {
    Operation& op = operations[0];
    if (!op.point_to_point || group_depth_ || eager_) return communicator(device, std::nullopt);
    auto& views = op.sends.empty() ? op.recvs : op.sends;
    auto [peer, view] = *views.begin();
    TORCH_CHECK(peer != rank_, "A rank can send to itself only in a batch with the receive.");
    views = {{peer > rank_, view}};
    return communicator(device, peer);
  }

  Communicator& communicator(c10::Device device, std::optional<int> peer) {
    const std::string pair =
        peer ? c10::str(std::min(rank_, *peer), ":", std::max(rank_, *peer)) : "";
    const std::string key = c10::str(device, "/", pair);
    Lock lock;
    if (communicators_.contains(key)) return *communicators_[key];
    const bool blocking = options->config.blocking == NcclConfig::kUnset
                              ? environment("TORCH_NCCL_USE_COMM_NONBLOCKING") != "1"
                              : options->config.blocking;
    auto made = std::make_shared<Communicator>(
        peer ? rank_ > *peer : rank_, peer ? 2 : size_, device, options->group_name,
        peer.has_value(), blocking);
    const std::string store_key = peer ? pair : std::to_string(group_communicators_++);
    lock.unlock();
    made->join(*store_, store_key);
    lock.lock();
    made->number = communicators.size();
    communicators.push_back(communicators_[key] = made);
    return *made;
  }

  void launch(Batch& batch) {
    batch.communicator->launch(
        std::move(batch.operations), batch.stream, watchdog(*batch.communicator));
    Lock lock;
    launched_.merge(timeline.record(batch.stream));
  }

  // At the timeout, TORCH_NCCL_ASYNC_ERROR_HANDLING chooses: 0 nothing, 2 abort, else end the
  // process.
  std::function<void()> watchdog(Communicator& watched) const {
    return [&watched, start = Time::now(), timeout = options->timeout, handling = error_handling_] {
      if (handling == "0" || Time::now() - start < timeout) return;
      std::cerr << "Watchdog caught collective operation timeout: it ran for " << timeout.count()
                << " milliseconds before timing out." << std::endl;
      if (handling != "2") std::abort();
      watched.aborted = true;
    };
  }

  void await(const Clock& point, const char* what) const {
    const auto start = Time::now();
    while (!timeline.finished(point) && !timeline.device_asserted) {
      TORCH_CHECK_WITH(
          DistBackendError, Time::now() - start < options->timeout, "ProcessGroup ", what,
          " timed out.");
      std::this_thread::sleep_for(1ms);
    }
  }

  static inline thread_local int group_depth_ = 0;
  static inline thread_local std::vector<Batch> batches_;

  const c10::intrusive_ptr<c10d::Store> store_;
  const std::string error_handling_ = environment("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3");
  std::map<std::string, std::shared_ptr<Communicator>> communicators_;
  std::optional<Coalesced> coalesced_;
  Clock launched_;
  bool eager_ = false;
  int group_communicators_ = 0;
  uint64_t submitted_ = 0;
};

}  // namespace sim
