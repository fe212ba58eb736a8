#include <bench/support.hpp>
#include <pullback/ops/conv1d.hpp>
#include <pullback/ops/conv_transpose1d.hpp>

namespace bench::conv1d {

struct Sizes {
  Index batch, in, out, length, kernel;
};

enum class Order : std::uint8_t { ChannelsFirst, ChannelsLast };

template <class Op>
void add_row(const std::string& name, const Sizes& s, const Op& op, Order order = Order::ChannelsFirst) {
  constexpr bool is_transposed = std::same_as<Op, pb::ConvTranspose1d>;
  const pb::Shape weight{is_transposed ? s.in : s.out, (is_transposed ? s.out : s.in) / op.groups, s.kernel};
  const bool is_last = order == Order::ChannelsLast;
  const auto convolve = [=](const auto& x, const auto& w, const auto& b) {
    const auto apply = [&](const auto& signal) {
      if constexpr (is_transposed) return pb::conv_transpose1d(signal, w, b, op);
      else return pb::conv1d(signal, w, b, op);
    };
    return is_last ? pb::transpose(apply(pb::transpose(x))) : apply(x);
  };
  const auto prepare = [=]<class T>(T) {
    const pb::Shape x = is_last ? pb::Shape{s.batch, s.length, s.in} : pb::Shape{s.batch, s.in, s.length};
    return forward_and_backward(convolve, leaf<T>(x), leaf<T>(weight), leaf<T>({s.out}));
  };
  const Index positions = is_transposed ? s.length : op.check({s.batch, s.in, s.length}, weight, {}).output_shape[2];
  const std::string label = describe({{"batch", s.batch},
                                      {"inputs", s.in},
                                      {"outputs", s.out},
                                      {"length", s.length},
                                      {"kernel", s.kernel},
                                      {"stride", op.stride},
                                      {"padding", op.padding.left},
                                      {"dilation", op.dilation},
                                      {"groups", op.groups}});
  add_both_types(std::string(Op::name) + "/" + name, prepare,
                 6.0 * static_cast<double>(s.batch * positions * weight.product()), label);
}

const Rows rows([] {
  using pb::Conv1d, pb::ConvTranspose1d, pb::Padding;
  add_row("whisper", {2, 384, 384, 3000, 3}, Conv1d{.stride = 2, .padding = 1});
  add_row("dilated", {16, 64, 64, 1024, 3}, Conv1d{.padding = 8, .dilation = 8});
  add_row("short", {4, 1024, 1024, 1024, 4}, Conv1d{.padding = 3, .groups = 1024});
  add_row("conformer", {8, 256, 256, 512, 31}, Conv1d{.padding = 15, .groups = 256});
  add_row("waveform", {4, 1, 512, 16000, 10}, Conv1d{.stride = 5});
  add_row("tiny", {8, 8, 16, 128, 5}, Conv1d{.padding = 2});

  add_row("gated_last", {8, 128, 128, 128, 3}, Conv1d{.padding = Padding::causal, .groups = 128}, Order::ChannelsLast);
  add_row("short_last", {4, 1024, 1024, 1024, 4}, Conv1d{.padding = 3, .groups = 1024}, Order::ChannelsLast);
  add_row("conformer_last", {8, 256, 256, 512, 31}, Conv1d{.padding = 15, .groups = 256}, Order::ChannelsLast);
  add_row("dense_last", {4, 256, 256, 512, 3}, Conv1d{.padding = 1}, Order::ChannelsLast);
  add_row("residual", {16, 32, 32, 512, 3}, Conv1d{.padding = Padding::causal, .dilation = 4});
  add_row("grouped", {2, 384, 384, 400, 31}, Conv1d{.padding = 15, .groups = 16});
  add_row("narrow_groups", {8, 128, 128, 512, 3}, Conv1d{.padding = 1, .groups = 32});
  add_row("downsample", {8, 128, 128, 2048, 5}, Conv1d{.stride = 2, .padding = 2, .groups = 128});
  add_row("wavenet", {1, 64, 128, 8192, 2}, Conv1d{.padding = Padding::causal, .dilation = 512});
  add_row("one_item", {1, 512, 512, 50, 3}, Conv1d{.padding = 1});
  add_row("few_positions", {128, 128, 128, 7, 3}, Conv1d{.padding = 1});
  add_row("large_weights", {1, 1024, 1024, 16, 3}, Conv1d{.padding = 1});
  add_row("spectrogram", {2, 1, 514, 32000, 512}, Conv1d{.stride = 128});
  add_row("prime", {3, 67, 131, 1021, 7}, Conv1d{.stride = 3, .padding = 2});
  add_row("upsample", {2, 256, 128, 256, 16}, ConvTranspose1d{.stride = 8, .padding = 4});
});

}  // namespace bench::conv1d
