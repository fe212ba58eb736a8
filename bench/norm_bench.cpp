#include <bench/support.hpp>
#include <pullback/nn/batch_norm.hpp>

namespace bench::norm {

void add_rows(const std::string& name, const pb::Shape& shape) {
  const std::string label = describe({{"rows", shape.product() / shape[-1]}, {"width", shape[-1]}});
  const auto rms_norm = [=]<class T>(T) {
    return forward_and_backward([](auto x, auto w) { return pb::rms_norm(x, w, {.eps = 1e-5}); }, leaf<T>(shape),
                                leaf<T>({shape[-1]}));
  };
  const auto layer_norm = [=]<class T>(T) {
    return forward_and_backward([](auto x, auto w, auto b) { return pb::layer_norm(x, w, b); }, leaf<T>(shape),
                                leaf<T>({shape[-1]}), leaf<T>({shape[-1]}));
  };
  add_both_types("rms_norm/" + name, rms_norm, 0, label);
  add_both_types("layer_norm/" + name, layer_norm, 0, label);
}

/// With float parameters, on [batch,channels,...].
void add_channel_rows(const std::string& name, const pb::Shape& shape) {
  add_both_types("group_norm/" + name,
                 [=]<class T>(T) { return forward_and_backward(pb::nn::GroupNorm<>(8, shape[1]), leaf<T>(shape)); });
  add_both_types("batch_norm/" + name,
                 [=]<class T>(T) { return forward_and_backward(pb::nn::BatchNorm<>(shape[1]), leaf<T>(shape)); });
  add_both_types("frozen_batch_norm/" + name, [=]<class T>(T) {
    pb::nn::BatchNorm<> layer(shape[1]);
    layer.training = false;
    return forward_and_backward(layer, leaf<T>(shape));
  });
}

const Rows rows([] {
  add_rows("small", {64, 256});
  add_rows("medium", {1024, 576});
  add_rows("large", {8192, 2048});
  add_rows("narrow", {8, 128, 128});
  add_rows("heads", {8, 128, 4, 32});
  add_rows("prime", {1021, 509});
  add_rows("one_row", {1, 4096});
  add_channel_rows("small", {8, 16, 50});
  add_channel_rows("medium", {16, 64, 500});
  add_channel_rows("large", {16, 256, 2000});
  add_channel_rows("features", {1024, 512});
});

}  // namespace bench::norm
