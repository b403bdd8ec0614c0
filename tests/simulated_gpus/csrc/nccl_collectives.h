// ProcessGroupNCCL's collectives: each checks its arguments, and says who sends what to whom.
#pragma once

#include "nccl_backend.h"

namespace sim {

class ProcessGroupNccl final : public NcclBackend {
 public:
  using NcclBackend::NcclBackend;
  using TensorLists = std::vector<Tensors>;

  bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> split(
      const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
      const c10::intrusive_ptr<Options>& opts) override {
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    return c10::make_intrusive<ProcessGroupNccl>(
        store, own - ranks.begin(), ranks.size(),
        c10::dynamic_intrusive_pointer_cast<NcclOptions>(opts));
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    return submit({all_reduce(only(tensors), opts.reduceOp)}, {}, tensors, opts.asyncOp);
  }

  WorkPtr allreduce_coalesced(
      Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) override {
    std::vector<Operation> operations;
    for (const Tensor& tensor : tensors) operations.push_back(all_reduce(tensor, opts.reduceOp));
    return submit(operations, {}, tensors, opts.asyncOp);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override {
    const Tensor data = flat(only(tensors));
    Operation op{"reduce", c10::str(describe({data}), ", root ", member(opts.rootRank))};
    op.sends = {{opts.rootRank, data}};
    if (rank_ == opts.rootRank) op.recvs = for_all(data);
    return submit({reducing(op, opts.reduceOp)}, {}, tensors, opts.asyncOp);
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override {
    const Tensor data = flat(only(tensors));
    Operation op{"broadcast", c10::str(describe({data}), ", root ", member(opts.rootRank))};
    if (rank_ == opts.rootRank) op.sends = for_all(data);
    op.recvs = {{opts.rootRank, data}};
    return submit({op}, {}, tensors, opts.asyncOp);
  }

  WorkPtr allgather(
      TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override {
    Operation op{
        "all_gather", describe(only(outputs)), for_all(flat(only(inputs))), by_rank(outputs[0])};
    return submit({op}, inputs, outputs[0], opts.asyncOp);
  }

  WorkPtr _allgather_base(
      Tensor& whole, Tensor& part, const c10d::AllgatherOptions& opts) override {
    return submit({all_gather(whole, part)}, {part}, {whole}, opts.asyncOp);
  }

  WorkPtr allgather_into_tensor_coalesced(
      Tensors& wholes, Tensors& parts, const c10d::AllgatherOptions& opts) override {
    std::vector<Operation> operations;
    for (size_t i = 0; i < parts.size(); i++)
      operations.push_back(all_gather(wholes.at(i), parts[i]));
    return submit(operations, parts, wholes, opts.asyncOp);
  }

  WorkPtr reduce_scatter(
      Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& opts) override {
    Operation op{
        "reduce_scatter", describe(only(inputs)), by_rank(inputs[0]), for_all(flat(only(outputs)))};
    return submit({reducing(op, opts.reduceOp)}, inputs[0], outputs, opts.asyncOp);
  }

  WorkPtr _reduce_scatter_base(
      Tensor& part, Tensor& whole, const c10d::ReduceScatterOptions& opts) override {
    return submit({reduce_scatter(part, whole, opts.reduceOp)}, {whole}, {part}, opts.asyncOp);
  }

  WorkPtr reduce_scatter_tensor_coalesced(
      Tensors& parts, Tensors& wholes, const c10d::ReduceScatterOptions& opts) override {
    std::vector<Operation> operations;
    for (size_t i = 0; i < parts.size(); i++) {
      operations.push_back(reduce_scatter(parts[i], wholes.at(i), opts.reduceOp));
    }
    return submit(operations, wholes, parts, opts.asyncOp);
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override {
    Operation op{"gather", c10::str(describe(inputs), ", root ", member(opts.rootRank))};
    op.sends = {{opts.rootRank, flat(only(inputs))}};
    if (rank_ != opts.rootRank) return submit({op}, inputs, {}, opts.asyncOp);
    op.recvs = by_rank(only(outputs));
    return submit({op}, inputs, outputs[0], opts.asyncOp);
  }

  WorkPtr scatter(
      Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) override {
    Operation op{"scatter", c10::str(describe(outputs), ", root ", member(opts.rootRank))};
    op.recvs = {{opts.rootRank, flat(only(outputs))}};
    if (rank_ != opts.rootRank) return submit({op}, {}, outputs, opts.asyncOp);
    op.sends = by_rank(only(inputs));
    return submit({op}, inputs[0], outputs, opts.asyncOp);
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override {
    return submit(
        {{"all_to_all", "", by_rank(inputs), by_rank(outputs)}}, inputs, outputs, opts.asyncOp);
  }

  WorkPtr alltoall_base(
      Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
      std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& opts) override {
    Operation op{"all_to_all", "", parts_of(input, input_rows), parts_of(output, output_rows)};
    return submit({op}, {input}, {output}, opts.asyncOp);
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    Operation op{
        .name = "send", .sends = {{member(peer), flat(only(tensors))}}, .point_to_point = true};
    return transfer(op, tensors);
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    Operation op{
        .name = "recv", .recvs = {{member(peer), flat(only(tensors))}}, .point_to_point = true};
    return transfer(op, tensors);
  }

  // An all-reduce that the host waits for.
  WorkPtr barrier(const c10d::BarrierOptions& opts) override {
    c10::Device device = getBoundDeviceId().value_or(cuda_device());
    if (!opts.device_ids.empty()) device = cuda_device(opts.device_ids[0]);
    Tensor token = at::zeros({1}, at::device(device).dtype(at::kFloat));
    WorkPtr work = submit({all_reduce(token, c10d::ReduceOp::SUM)}, {}, {token}, opts.asyncOp);
    if (work) static_cast<NcclWork&>(*work).blocks_host = true;
    else c10::impl::VirtualGuardImpl(c10::kCUDA).synchronizeStream(current_stream(device));
    return work;
  }

 private:
  using Views = std::map<int, Tensor>;

  template <typename T>
  static const T& only(const std::vector<T>& items) {
    TORCH_CHECK_VALUE(items.size() == 1, "Expecting one tensor only but got ", items.size());
    return items[0];
  }

  int member(int64_t rank) const {
    TORCH_CHECK_VALUE(0 <= rank && rank < size_, "NCCL error: invalid rank ", rank);
    return rank;
  }

  static Tensor view(const Tensor& tensor) {
    static const std::set<at::ScalarType> supported{
        at::kHalf, at::kBFloat16, at::kFloat, at::kDouble,        at::kChar,       at::kByte,
        at::kInt,  at::kLong,     at::kBool,  at::kFloat8_e4m3fn, at::kFloat8_e5m2};
    TORCH_CHECK_VALUE(tensor.is_cuda() && !tensor.is_sparse(), "Tensors must be CUDA and dense");
    InsideKernel inside;
    Tensor real = tensor.is_complex() ? at::view_as_real(host_view(tensor)) : host_view(tensor);
    TORCH_CHECK_TYPE(
        supported.contains(real.scalar_type()),
        "Input tensor data type is not supported for NCCL process group: ", real.scalar_type());
    return real;
  }

  static Tensor flat(const Tensor& tensor) {
    TORCH_CHECK_VALUE(
        tensor.is_contiguous(tensor.suggest_memory_format()), "Tensors must be contiguous");
    Tensor data = view(tensor);
    InsideKernel inside;
    return data.as_strided({data.numel()}, {1});
  }

  static std::string describe(const Tensors& tensors) {
    std::vector<int64_t> counts;
    for (const Tensor& tensor : tensors) counts.push_back(tensor.numel());
    return c10::str(tensors.at(0).scalar_type(), c10::IntArrayRef(counts));
  }

  Views for_all(const Tensor& data) const {
    Views views;
    for (int peer = 0; peer < size_; peer++) views[peer] = data;
    return views;
  }

  Views by_rank(const Tensors& tensors) const {
    TORCH_CHECK_VALUE(
        std::ssize(tensors) == size_, "Expected a tensor for each of ", size_, " ranks");
    Views views;
    for (int peer = 0; peer < size_; peer++) views[peer] = view(tensors[peer]);
    return views;
  }

  // With no `rows`, into equal parts.
  Views parts_of(const Tensor& tensor, const std::vector<int64_t>& rows = {}) const {
    if (!rows.empty()) c10d::checkSplitSizes(rows, tensor, size_);
    const Tensor data = flat(tensor);
    TORCH_CHECK_VALUE(
        !rows.empty() || data.numel() % size_ == 0, "The tensor does not divide equally");
    InsideKernel inside;
    Views views;
    for (int64_t peer = 0, start = 0; peer < size_; start += views[peer++].numel()) {
      const int64_t length = rows.empty()
                                 ? data.numel() / size_
                                 : data.numel() / std::max<int64_t>(1, tensor.size(0)) * rows[peer];
      views[peer] = data.narrow(0, start, length);
    }
    return views;
  }

  static Operation reducing(Operation op, const c10d::ReduceOp& how) {
    using Op = c10d::ReduceOp;
    static const std::map<Op::RedOpType, const char*> names{
        {Op::SUM, "sum"},
        {Op::AVG, "avg"},
        {Op::PRODUCT, "product"},
        {Op::MIN, "min"},
        {Op::MAX, "max"}};
    TORCH_CHECK_VALUE(names.contains(how.op_), "Cannot use this ReduceOp with the simulated NCCL");
    op.reduction = how.op_;
    op.details += c10::str(", ", names.at(how.op_));
    return op;
  }

  void check_parts(const Tensor& whole, const Tensor& part) const {
    TORCH_CHECK_TYPE(
        whole.dtype() == part.dtype(), "output tensor must have the same type as input tensor");
    TORCH_CHECK_VALUE(
        whole.numel() == part.numel() * size_,
        "The whole tensor must be world_size times as large as a part");
  }

  Operation all_reduce(const Tensor& tensor, const c10d::ReduceOp& how) const {
    const Views views = for_all(flat(tensor));
    return reducing({"all_reduce", describe({tensor}), views, views}, how);
  }

  Operation all_gather(const Tensor& whole, const Tensor& part) const {
    check_parts(whole, part);
    return {"all_gather", describe(Tensors(size_, part)), for_all(flat(part)), parts_of(whole)};
  }

  Operation reduce_scatter(
      const Tensor& part, const Tensor& whole, const c10d::ReduceOp& how) const {
    check_parts(whole, part);
    return reducing(
        {"reduce_scatter", describe(Tensors(size_, part)), parts_of(whole), for_all(flat(part))},
        how);
  }

  WorkPtr transfer(const Operation& op, const Tensors& tensors) {
    return submit({op}, {}, tensors, /*async=*/true);
  }
};

}  // namespace sim
