// Series of numbers as curves for the terminal.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <pullback/core/error.hpp>
#include <vector>

namespace pullback {

struct PlotOptions {
  int width = 64;  // of the curve's area, in characters; the labels take 11 more
  int height = 12;
  bool log_scale = false;
};

namespace detail {

/// A grid of characters, each a Braille pattern of 2 by 4 dots or a plain mark. Positions run from 0 to 1, upwards.
class Canvas {
 public:
  Canvas(int width, int height)
      : width_(width), height_(height), dots_(to_size(Index{width} * height), 0), marks_(dots_.size(), ' ') {}

  int dot_columns() const { return 2 * width_; }

  void line(double x0, double y0, double x1, double y1) {
    constexpr std::array<int, 8> bit{0, 3, 1, 4, 2, 5, 6, 7};  // Unicode's numbering of the dots, row by row
    const Index column0 = column_at(x0), row0 = row_at(y0), column1 = column_at(x1), row1 = row_at(y1);
    const Index steps = std::max({std::abs(column1 - column0), std::abs(row1 - row0), Index{1}});
    for (Index i = 0; i <= steps; ++i) {
      const auto between = [&](Index from, Index to) { return (from * (steps - i) + to * i + steps / 2) / steps; };
      const Index column = between(column0, column1), row = between(row0, row1);
      char& dots = dots_[cell(column, row)];
      dots = static_cast<char>(dots | 1 << bit[to_size(row % 4 * 2 + column % 2)]);
    }
  }

  void mark(double x, double y, char symbol) { marks_[cell(column_at(x), row_at(y))] = symbol; }

  /// As UTF-8, counting from the top.
  std::string row(int row) const {
    std::string text;
    for (std::size_t i = to_size(Index{row} * width_); i < to_size(Index{row + 1} * width_); ++i) {
      const int dots = static_cast<unsigned char>(dots_[i]);
      if (marks_[i] != ' ' || dots == 0) text += marks_[i];
      else text += {'\xe2', static_cast<char>(0xa0 | dots >> 6), static_cast<char>(0x80 | (dots & 0x3f))};
    }
    return text.erase(text.find_last_not_of(' ') + 1);
  }

 private:
  Index column_at(double x) const { return std::lround(std::clamp(x, 0.0, 1.0) * (2 * width_ - 1)); }
  Index row_at(double y) const { return std::lround((1 - std::clamp(y, 0.0, 1.0)) * (4 * height_ - 1)); }
  std::size_t cell(Index column, Index row) const { return to_size(row / 4 * width_ + column / 2); }

  int width_, height_;
  std::string dots_, marks_;  // a byte for each cell
};

/// The least interval that holds some numbers.
struct Extent {
  double low = std::numeric_limits<double>::infinity(), high = -low;

  void include(double x) { low = std::min(low, x), high = std::max(high, x); }
  /// From 0 at `low` to 1 at `high`. The halves cannot overflow.
  double fraction(double x) const { return high / 2 > low / 2 ? (x / 2 - low / 2) / (high / 2 - low / 2) : 0.5; }
};

/// A picture of one series or more, each of which has a `name`, and `values` at some rising `steps`.
template <class Series>
class Plot {
 public:
  Plot(const std::vector<Series>& all, const PlotOptions& options)
      : options_(options), first_(all[0].steps.front()), last_(first_), canvas_(options.width, options.height) {
    for (const Series& each : all)
      first_ = std::min(first_, each.steps.front()), last_ = std::max(last_, each.steps.back());
    std::vector<Curve> curves;
    for (const Series& each : all) {
      curves.push_back(averaged(each));
      for (const Point& point : curves.back().points) range_.include(point.y);
    }
    for (std::size_t i = 0; i < curves.size(); ++i) draw(i, all[i].name, curves[i]);
  }

  std::string text() const {
    std::string text;
    for (int row = 0; row < options_.height; ++row) {
      const double y = std::lerp(range_.high, range_.low, static_cast<double>(row) / (options_.height - 1));
      const bool is_labelled = std::isfinite(y) && (row % 4 == 0 || row == options_.height - 1);
      text += join(
          {to_the_right(is_labelled ? label(y) : "", label_width), is_labelled ? " ┤" : " │", canvas_.row(row), "\n"});
    }
    const std::string margin(label_width + 1, ' '), first = join({first_});
    text += join({margin, "└"});
    for (int i = 0; i < options_.width; ++i) text += "─";
    const std::string last = to_the_right(join({last_}), options_.width - 1 - static_cast<Index>(first.size()));
    return join({text, "\n", margin, " ", first, " ", last, "\n", margin, legend_, "\n"});
  }

 private:
  static constexpr int label_width = 9;

  struct Point {
    double x, y;  // x from 0 to 1
  };
  struct Curve {
    std::vector<Point> points;
    Index left_out = 0;
  };

  Curve averaged(const Series& series) const {
    const Extent steps{static_cast<double>(first_), static_cast<double>(last_)};
    const int columns = canvas_.dot_columns();
    Curve curve;
    double count = 0;
    for (std::size_t i = 0; i < series.steps.size(); ++i) {
      const double x = std::round(steps.fraction(static_cast<double>(series.steps[i])) * (columns - 1)) / (columns - 1);
      const double y = options_.log_scale ? std::log(series.values[i]) : series.values[i];
      if (!std::isfinite(y)) ++curve.left_out;
      else if (curve.points.empty() || curve.points.back().x != x) curve.points.push_back({x, y}), count = 1;
      else curve.points.back().y = std::lerp(curve.points.back().y, y, 1 / ++count);
    }
    return curve;
  }

  /// Series number 0 is a line, and the others are marks.
  void draw(std::size_t number, const std::string& name, const Curve& curve) {
    constexpr std::string_view marks = "*ox+";
    const char mark = marks[number % marks.size()];
    for (std::size_t i = 0; i < curve.points.size(); ++i) {
      const Point &point = curve.points[i], &before = curve.points[i > 0 ? i - 1 : 0];
      if (number == 0) canvas_.line(before.x, range_.fraction(before.y), point.x, range_.fraction(point.y));
      else canvas_.mark(point.x, range_.fraction(point.y), mark);
    }
    legend_ += number == 0 ? join({" ⠒ ", name}) : join({"   ", mark, " ", name});
    if (curve.left_out > 0) legend_ += join({" (", curve.left_out, " off the scale)"});
  }

  std::string label(double y) const {
    std::array<char, 32> digits{};
    const double value = options_.log_scale ? std::exp(y) : y;
    return {digits.data(),
            std::to_chars(digits.data(), digits.data() + digits.size(), value, std::chars_format::general, 3).ptr};
  }

  static std::string to_the_right(std::string text, Index width) {
    return text.insert(0, to_size(std::max<Index>(width - static_cast<Index>(text.size()), 0)), ' ');
  }

  PlotOptions options_;
  Index first_, last_;  // steps
  Extent range_;        // of the values
  Canvas canvas_;
  std::string legend_;
};

}  // namespace detail
}  // namespace pullback
