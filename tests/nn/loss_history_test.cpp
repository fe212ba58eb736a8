#include <pullback/nn/loss_history.hpp>
#include <tests/support/check.hpp>

namespace testing::loss_history {

TEST_CASE("LossHistory: CSV has a row for each step, and names stay text") {
  pb::LossHistory history;
  history.add(1, 2.7F);
  history.add(10, 1.0 / 3);
  history.add(5, -HUGE_VAL, "=a,\"b\"");
  history.add(10, 1e-9, "=a,\"b\"");
  CHECK(history.csv() == "step,loss,\"'=a,\"\"b\"\"\"\n1,2.7,\n5,,-inf\n10,0.3333333333333333,1e-09\n");
  CHECK_FAILS_WITH("steps must rise, but 10 follows 10 in \"loss\"", history.add(10, 0));
  CHECK(pb::LossHistory().csv() == "step\n");
}

TEST_CASE("LossHistory: a falling line is drawn as a diagonal, on either scale") {
  pb::LossHistory linear, exponential;
  for (int step = 0; step <= 7; ++step) linear.add(step, 7 - step), exponential.add(step, std::pow(10, 7 - step));
  linear.add(0, NAN, "validation");
  linear.add(7, 7, "validation");
  CHECK(linear.plot({.width = 4, .height = 2}) ==
        "        7 ┤⠑⢄ o\n"
        "        0 ┤  ⠑⢄\n"
        "          └────\n"
        "           0  7\n"
        "           ⠒ loss   o validation (1 off the scale)\n");
  CHECK(exponential.plot({.width = 4, .height = 2, .log_scale = true}).starts_with("    1e+07 ┤⠑⢄\n        1 ┤  ⠑⢄\n"));
}

TEST_CASE("LossHistory: points in one column are averaged, and no values are too odd to draw") {
  pb::LossHistory noisy;
  for (int step = 0; step < 60'000; ++step) noisy.add(step, step % 2 == 0 ? 1 : 3);
  CHECK(noisy.plot({.width = 2, .height = 2}).starts_with("        2 ┤"));

  for (const std::vector<double>& values : {std::vector<double>{1}, {1, 1}, {NAN}, {-1.7e308, 1.7e308}, {0, 5e-324}}) {
    pb::LossHistory history;
    for (pb::Index step = 0; const double value : values) history.add(step++, value);
    CHECK(std::ranges::count(history.plot({.height = 5}), '\n') == 8);
  }
  CHECK(pb::LossHistory().plot().empty());
  CHECK_FAILS_WITH("not 1 by 12", noisy.plot({.width = 1}));
}

}  // namespace testing::loss_history
