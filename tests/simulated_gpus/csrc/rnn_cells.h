// On CUDA, recurrent layers call fused cells that have no CPU kernel. These are made of other ops.
#pragma once

#include <ATen/ATen.h>
#include <torch/library.h>

namespace sim {

using at::Tensor;
using Bias = std::optional<Tensor>;

inline Tensor add_bias(const Tensor& gates, const Bias& bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

// The last result of each is a workspace for the fused backward, which is not used.
inline std::tuple<Tensor, Tensor, Tensor> lstm_cell(
    const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& cell,
    const Bias& input_bias, const Bias& hidden_bias) {
  auto gates =
      (add_bias(input_gates, input_bias) + add_bias(hidden_gates, hidden_bias)).chunk(4, 1);
  Tensor next_cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next_cell.tanh(), next_cell, cell.new_empty({0})};
}

inline std::tuple<Tensor, Tensor> gru_cell(
    const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& hidden,
    const Bias& input_bias, const Bias& hidden_bias) {
  auto from_input = add_bias(input_gates, input_bias).chunk(3, 1);
  auto from_hidden = add_bias(hidden_gates, hidden_bias).chunk(3, 1);
  Tensor reset = (from_input[0] + from_hidden[0]).sigmoid();
  Tensor update = (from_input[1] + from_hidden[1]).sigmoid();
  Tensor candidate = (from_input[2] + reset * from_hidden[2]).tanh();
  return {candidate + update * (hidden - candidate), hidden.new_empty({0})};
}

inline void implement_cells(torch::Library& library) {
  library.impl("_thnn_fused_lstm_cell", lstm_cell);
  library.impl("_thnn_fused_gru_cell", gru_cell);
}

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) { implement_cells(library); }
TORCH_LIBRARY_IMPL(aten, CUDA, library) { implement_cells(library); }

}  // namespace sim
