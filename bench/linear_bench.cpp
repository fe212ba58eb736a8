#include <bench/support.hpp>

namespace bench::linear {

void add_row(const std::string& name, Index rows, Index in, Index out) {
  const auto prepare = [=]<class T>(T) {
    return forward_and_backward([](auto x, auto w) { return pb::linear(x, w); }, leaf<T>({rows, in}),
                                leaf<T>({out, in}));
  };
  add_both_types("linear/" + name, prepare, 6.0 * static_cast<double>(rows * in * out),
                 describe({{"rows", rows}, {"inputs", in}, {"outputs", out}}));
}

const Rows rows([] {
  add_row("ffn", 1024, 576, 1536);
  add_row("large", 2048, 1024, 1024);
  add_row("small", 32, 256, 512);
  add_row("narrow", 1024, 128, 128);
  add_row("one_row", 1, 1536, 576);
  add_row("prime", 1021, 769, 509);
  add_row("few_rows", 4, 1024, 1024);
  add_row("few_outputs", 20000, 64, 3);
  add_row("vocabulary", 256, 576, 16384);
});

}  // namespace bench::linear
