// Losses and other figures by step, as CSV and as a curve for the terminal.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <map>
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
  Canvas(int width, int height) : width_(width), height_(height), cells_(to_size(Index{width} * height)) {}

  int dot_columns() const { return 2 * width_; }

  void line(double x0, double y0, double x1, double y1) {
    constexpr std::array<std::array<int, 2>, 4> bit{{{0, 3}, {1, 4}, {2, 5}, {6, 7}}};  // Unicode's numbering
    const auto [column0, row0] = dot_at(x0, y0);
    const auto [column1, row1] = dot_at(x1, y1);
    const Index steps = std::max({std::abs(column1 - column0), std::abs(row1 - row0), Index{1}});
    for (Index i = 0; i <= steps; ++i) {
      const auto between = [&](Index from, Index to) { return (from * (steps - i) + to * i + steps / 2) / steps; };
      const Index column = between(column0, column1), row = between(row0, row1);
      cell(column, row).dots |= 1 << bit[to_size(row % 4)][to_size(column % 2)];
    }
  }

  void mark(double x, double y, char symbol) {
    const auto [column, row] = dot_at(x, y);
    cell(column, row).mark = symbol;
  }

  /// As UTF-8, counting from the top.
  std::string row(int row) const {
    std::string text;
    for (Index i = Index{row} * width_; i < Index{row + 1} * width_; ++i) {
      const auto [dots, mark] = cells_[to_size(i)];
      if (mark != ' ' || dots == 0) text += mark;
      else text += {'\xe2', static_cast<char>(0xa0 | dots >> 6), static_cast<char>(0x80 | (dots & 0x3f))};
    }
    return text.erase(text.find_last_not_of(' ') + 1);
  }

 private:
  struct Cell {
    int dots = 0;
    char mark = ' ';
  };

  std::pair<Index, Index> dot_at(double x, double y) const {
    return {std::lround(std::clamp(x, 0.0, 1.0) * (2 * width_ - 1)),
            std::lround((1 - std::clamp(y, 0.0, 1.0)) * (4 * height_ - 1))};
  }
  Cell& cell(Index column, Index row) { return cells_[to_size(row / 4 * width_ + column / 2)]; }

  int width_, height_;
  std::vector<Cell> cells_;
};

/// The least interval that holds some numbers.
struct Extent {
  double low = std::numeric_limits<double>::infinity(), high = -low;

  void include(double x) { low = std::min(low, x), high = std::max(high, x); }
  /// From 0 at `low` to 1 at `high`. The halves cannot overflow.
  double fraction(double x) const { return high / 2 > low / 2 ? (x / 2 - low / 2) / (high / 2 - low / 2) : 0.5; }
};

/// A CSV field that a spreadsheet shows as this text, and never runs as a formula.
inline std::string csv_text(std::string text) {
  if (text.find_first_of("=+-@\t\r") == 0) text.insert(0, 1, '\'');
  return text.find_first_of(",;\"\t\r\n") == std::string::npos ? text : join({std::quoted(text, '"', '"')});
}

/// The fewest digits that give the number back, as a float if it is one.
inline std::string shortest_text(double x) {
  std::array<char, 32> text{};
  const bool is_float = std::abs(x) <= std::numeric_limits<float>::max() && static_cast<float>(x) == x;
  return {text.data(), is_float ? std::to_chars(text.data(), text.data() + text.size(), static_cast<float>(x)).ptr
                                : std::to_chars(text.data(), text.data() + text.size(), x).ptr};
}

}  // namespace detail

class LossHistory {
 public:
  struct Series {
    std::string name;
    std::vector<Index> steps;  // rising
    std::vector<double> values;

    friend bool operator==(const Series&, const Series&) = default;
  };

  /// Adds a point to the series `name`, which the first such call creates.
  void add(Index step, double value, std::string_view name = "loss") {
    auto found = std::ranges::find(series_, name, &Series::name);
    if (found == series_.end()) found = series_.insert(found, {std::string(name), {}, {}});
    if (!found->steps.empty() && step <= found->steps.back())
      fail("LossHistory", "steps must rise, but ", step, " follows ", found->steps.back(), " in ", std::quoted(name));
    found->steps.push_back(step);
    found->values.push_back(value);
  }

  const std::vector<Series>& series() const { return series_; }
  friend bool operator==(const LossHistory&, const LossHistory&) = default;

  /// A row for each step and a column for each series, empty where it has no point.
  std::string csv() const {
    std::string text = "step";
    std::map<Index, std::vector<std::string>> rows;
    for (std::size_t column = 0; const auto& [name, steps, values] : series_) {
      text += ',' + detail::csv_text(name);
      for (std::size_t i = 0; i < steps.size(); ++i)
        rows.try_emplace(steps[i], series_.size()).first->second[column] = detail::shortest_text(values[i]);
      ++column;
    }
    for (const auto& [step, fields] : rows) {
      text += '\n' + std::to_string(step);
      for (const std::string& field : fields) text += ',' + field;
    }
    return text + '\n';
  }

  /// Lines of UTF-8: the first series as a curve, the others as marks. Points that share a column are averaged, and
  /// those that have no place on the scale are counted below it. Empty if there are no points.
  std::string plot(const PlotOptions& options = {}) const {
    constexpr int most = 4096, label_width = 9;
    if (std::min(options.width, options.height) < 2 || std::max(options.width, options.height) > most)
      fail("LossHistory", "a plot has 2 to ", most, " characters each way, not ", options.width, " by ",
           options.height);
    if (series_.empty()) return {};
    Index first = series_[0].steps.front(), last = first;
    for (const Series& each : series_)
      first = std::min(first, each.steps.front()), last = std::max(last, each.steps.back());

    detail::Canvas canvas(options.width, options.height);
    std::vector<Curve> curves;
    detail::Extent range;
    for (const Series& each : series_) {
      curves.push_back(averaged(each, {static_cast<double>(first), static_cast<double>(last)}, canvas.dot_columns(),
                                options.log_scale));
      for (const auto& [x, y] : curves.back().points) range.include(y);
    }
    const std::string legend = draw(curves, range, canvas);

    std::string text;
    for (int row = 0; row < options.height; ++row) {
      const double y = std::lerp(range.high, range.low, static_cast<double>(row) / (options.height - 1));
      const bool is_labelled = std::isfinite(y) && (row % 4 == 0 || row == options.height - 1);
      const std::string label = detail::join({std::setprecision(3), options.log_scale ? std::exp(y) : y});
      text += detail::join(
          {std::setw(label_width), is_labelled ? label : "", is_labelled ? " ┤" : " │", canvas.row(row), "\n"});
    }
    const std::string margin(label_width + 1, ' '), first_label = std::to_string(first);
    text += margin + "└";
    for (int i = 0; i < options.width; ++i) text += "─";
    const int room = options.width - 1 - static_cast<int>(first_label.size());
    return text +
           detail::join({"\n", margin, " ", first_label, " ", std::setw(room), last, "\n", margin, legend, "\n"});
  }

 private:
  struct Curve {
    std::vector<std::pair<double, double>> points;  // x from 0 to 1
    Index left_out = 0;
  };

  static Curve averaged(const Series& series, detail::Extent steps, int columns, bool log_scale) {
    Curve curve;
    double count = 0;
    for (std::size_t i = 0; i < series.steps.size(); ++i) {
      const double x = std::round(steps.fraction(static_cast<double>(series.steps[i])) * (columns - 1)) / (columns - 1);
      const double y = log_scale ? std::log(series.values[i]) : series.values[i];
      if (!std::isfinite(y)) ++curve.left_out;
      else if (curve.points.empty() || curve.points.back().first != x) curve.points.emplace_back(x, y), count = 1;
      else curve.points.back().second = std::lerp(curve.points.back().second, y, 1 / ++count);
    }
    return curve;
  }

  /// Returns the legend.
  std::string draw(const std::vector<Curve>& curves, detail::Extent range, detail::Canvas& canvas) const {
    constexpr std::string_view marks = "*ox+";
    std::string legend;
    for (std::size_t i = 0; i < curves.size(); ++i) {
      const auto& [points, left_out] = curves[i];
      const char mark = marks[i % marks.size()];
      for (std::size_t j = 0; j < points.size(); ++j) {
        const auto [x, y] = points[j];
        const auto [x_before, y_before] = points[j > 0 ? j - 1 : 0];
        if (i == 0) canvas.line(x_before, range.fraction(y_before), x, range.fraction(y));
        else canvas.mark(x, range.fraction(y), mark);
      }
      legend += (i == 0 ? " ⠒ " : std::string("   ") + mark + ' ') + series_[i].name;
      if (left_out > 0) legend += detail::join({" (", left_out, " off the scale)"});
    }
    return legend;
  }

  std::vector<Series> series_;
};

}  // namespace pullback
