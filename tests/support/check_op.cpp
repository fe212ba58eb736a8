#include <pullback/transforms/gradcheck.hpp>
#include <tests/support/check_op.hpp>

namespace testing {
namespace {

using Doubles = pb::Tensor<double>;
using pb::DType;

pb::Rng generator;

/// Restarts the generator for each test case, so that a case draws the same numbers when it is run alone.
struct Reseeder : doctest::IReporter {
  explicit Reseeder(const doctest::ContextOptions& /*options*/) {}
  void test_case_start(const doctest::TestCaseData& /*test*/) override { generator = pb::Rng(1); }
  void report_query(const doctest::QueryData& /*query*/) override {}
  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*test*/) override {}
  void test_case_end(const doctest::CurrentTestCaseStats& /*stats*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*exception*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*subcase*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*assertion*/) override {}
  void log_message(const doctest::MessageData& /*message*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*test*/) override {}
};
REGISTER_LISTENER("reseeder", 1, Reseeder);

enum class Storage : std::uint8_t { Dense, Sliced, Transposed, Flipped, Broadcast };

/// The same values in `type`, laid out another way. For Broadcast, the values repeat along the first axis already.
pb::AnyTensor stored(const Doubles& values, DType type, Storage storage) {
  if (!values.defined()) return {};
  const pb::Shape& shape = values.shape();
  if (shape.empty() || values.size() == 0 || storage == Storage::Dense) return values.copied(type);
  pb::Layout layout = pb::Layout::row_major(shape);
  pb::Index offset = 0, room = values.size();
  if (storage == Storage::Sliced) {
    const pb::Index step = 1 + generator.below(2);
    const pb::Layout larger = pb::Layout::row_major(shape.with(-1, step * shape[-1] + 3));
    layout.strides = larger.strides.with(-1, step);
    offset = 1;
    room = larger.shape.product();
  } else if (storage == Storage::Transposed) {
    pb::Dims order = layout.memory_order();
    const pb::Index last = shape.size() - 1 - (shape.size() > 2 ? generator.below(2) : 0);
    std::swap(order[last], order[std::max<pb::Index>(last - 1, 0)]);
    layout = pb::Layout::ordered(shape, order);
  } else if (storage == Storage::Flipped) {
    const pb::Index axis = generator.below(shape.size());
    offset = (shape[axis] - 1) * layout.strides[axis];
    layout.strides[axis] *= -1;
  } else {
    return pb::slice(values, 0, 0, 1).copied(type).aliased(pb::Layout::row_major(shape.with(0, 1)).broadcast(shape));
  }
  const pb::AnyTensor view = Doubles::full({room}, NAN).copied(type).aliased(layout, offset);
  pb::BackendTraits<pb::Cpu>::copy(values.view(), view.view());
  return view;
}

/// Rounded so that both 16-bit types hold them exactly.
Doubles coarse(const Doubles& x) {
  return x.defined() ? pb::cast<double>(pb::cast<pb::half>(pb::cast<pb::bfloat16>(x))) : x;
}

Doubles repeating_first_slice(const Doubles& x) {
  return x.defined() && x.rank() > 0 && x.size() > 0 ? pb::copy(pb::expand(pb::slice(x, 0, 0, 1), x.shape())) : x;
}

struct Setting {
  DType type = DType::Float64;
  bool has_wide_weights = false;
  Storage storage = Storage::Dense;
  bool mixes_storage = false;  // some arguments stay dense
  unsigned wanted = ~0U;       // a bit for each argument
};

pb::AnyTensor stored(const Argument& argument, const Setting& setting) {
  const DType type = argument.is_weight && setting.has_wide_weights ? pb::work_type(setting.type) : setting.type;
  return stored(argument.values, type,
                setting.mixes_storage && generator.below(2) == 0 ? Storage::Dense : setting.storage);
}

Outcome run(const Subject& op, const std::vector<Argument>& arguments,
            const std::function<Doubles(const pb::Shape&)>& dy_for, const Setting& setting) {
  std::vector<pb::AnyTensor> tensors;
  for (const Argument& argument : arguments) {
    const bool is_wanted = (setting.wanted >> tensors.size() & 1U) != 0;
    const pb::AnyTensor& x = tensors.emplace_back(stored(argument, setting));
    if (x.defined()) x.set_requires_grad(is_wanted);
  }
  pb::Tape tape;
  Outcome outcome{op(setting.type, tensors)};
  const pb::AnyTensor& y = outcome.front();
  pb::Gradients gradients;
  if (tape.tracks(y)) {
    const pb::AnyTensor dy = stored(dy_for(y.shape()), y.dtype(), setting.storage);
    gradients = y.dtype() == DType::Float64
                    ? tape.backward(Doubles(y), Doubles(dy))
                    : tape.backward(pb::Operand<float>(pb::Unchecked{}, y), {pb::Unchecked{}, dy});
  }
  for (const pb::AnyTensor& x : tensors)
    outcome.push_back(x.defined() && gradients.contains(x) ? *gradients.find(x) : pb::AnyTensor());
  return outcome;
}

pb::AnyTensor tangent(const Subject& op, const std::vector<Argument>& arguments,
                      const std::vector<Argument>& directions, const Setting& setting) {
  const pb::detail::Sweep sweep;
  std::vector<pb::AnyTensor> tensors;
  for (std::size_t i = 0; i < arguments.size(); ++i)
    sweep.attach("check_op", tensors.emplace_back(stored(arguments[i], setting)), stored(directions[i], setting));
  return sweep.tangent_of(op(setting.type, tensors));
}

void compare(const Outcome& actual, const Outcome& expected, const Setting& setting) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const std::string what = i == 0 ? "the output" : "the gradient of argument " + std::to_string(i - 1);
    INFO(what, " in ", setting.type, "; wide weights ", setting.has_wide_weights, ", storage ",
         static_cast<int>(setting.storage), ", wanted ", setting.wanted);
    const bool is_expected = expected[i].defined() && (i == 0 || (setting.wanted >> (i - 1) & 1U) != 0);
    CHECK(actual[i].defined() == is_expected);
    if (is_expected && actual[i].defined()) CHECK(close(actual[i], expected[i], tolerance_of(setting.type)));
  }
}

constexpr std::array real_types{DType::Float64, DType::Float32, DType::BFloat16, DType::Float16};

std::vector<Argument> transformed(std::vector<Argument> arguments, Doubles (*f)(const Doubles&)) {
  for (Argument& argument : arguments) argument.values = f(argument.values);
  return arguments;
}

void check_derivatives(const Subject& op, const std::vector<Argument>& arguments) {
  std::vector<Doubles> present;
  for (const Argument& argument : arguments)
    if (argument.values.defined()) present.push_back(argument.values);
  const auto on_present = [&](const std::vector<Doubles>& inputs) {
    std::vector<pb::AnyTensor> all(arguments.size());
    for (std::size_t i = 0, next = 0; i < all.size(); ++i)
      if (arguments[i].values.defined()) all[i] = inputs[next++];
    return Doubles(op(DType::Float64, all));
  };
  const pb::GradcheckReport report = pb::gradcheck(on_present, present);
  CHECK_MESSAGE(static_cast<bool>(report), report.failures);
}

void check_tangents(const Subject& op, const std::vector<Argument>& arguments) {
  const std::vector<Argument> directions =
      transformed(arguments, [](const Doubles& x) { return x.defined() ? coarse(random_values(x.shape())) : x; });
  const pb::AnyTensor expected = [&] {
    const pb::UseDefinitions definitions;
    return tangent(op, arguments, directions, {});
  }();
  for (const DType type : real_types) {
    INFO("the tangent in ", type);
    const auto storage = static_cast<Storage>(generator.below(4));
    const pb::AnyTensor actual = tangent(op, arguments, directions, {type, true, storage, true});
    CHECK(actual.defined() == expected.defined());
    if (actual.defined() && expected.defined()) CHECK(close(actual, expected, tolerance_of(type)));
  }
}

}  // namespace

pb::Rng& rng() { return generator; }

Doubles random_values(const pb::Shape& shape, double low, double high) {
  return pb::uniform<double>(shape, generator, low, high);
}

Outcome run_in_double(const Subject& op, const std::vector<Argument>& arguments,
                      const std::function<Doubles(const pb::Shape&)>& dy_for) {
  return run(op, arguments, dy_for, {});
}

void check_types(const Subject& op, const std::vector<Argument>& arguments, const Doubles& dy,
                 const Outcome& expected) {
  const auto given = [&](const pb::Shape&) { return dy; };
  for (const DType type : real_types) {
    for (const Storage storage : {Storage::Dense, Storage::Sliced, Storage::Transposed, Storage::Flipped}) {
      const Setting setting{type, generator.below(2) == 0, storage, generator.below(2) == 0};
      compare(run(op, arguments, given, setting), expected, setting);
    }
    const Outcome together = run(op, arguments, given, {type});
    const pb::ThreadLimit one(1);
    const Outcome alone = run(op, arguments, given, {type});
    for (std::size_t i = 0; i < alone.size(); ++i)
      if (alone[i].defined())
        CHECK_MESSAGE(same(together[i], alone[i]), "result ", i, " in ", type, " depends on the threads");
  }
}

void check_subject(const Subject& op, const std::vector<Argument>& arguments) {
  std::string shapes;
  for (const Argument& argument : arguments)
    shapes += argument.values.defined() ? pb::detail::join({argument.values.shape(), " "}) : "absent ";
  INFO("arguments ", shapes);
  check_derivatives(op, arguments);

  Doubles dy;
  const auto by_definition = [&](const std::vector<Argument>& values, Doubles (*shape_dy)(const Doubles&)) {
    const pb::UseDefinitions definitions;
    return run(op, values, [&](const pb::Shape& shape) { return dy = shape_dy(coarse(random_values(shape))); }, {});
  };
  const auto same_dy = [&](const pb::Shape&) { return dy; };

  const std::vector<Argument> exact = transformed(arguments, coarse);
  const Outcome expected = by_definition(exact, [](const Doubles& x) { return x; });
  check_types(op, exact, dy, expected);
  for (unsigned wanted = 0; wanted + 1 < 1U << arguments.size(); ++wanted) {
    const Setting setting{.type = real_types[wanted % 2], .wanted = wanted};
    compare(run(op, exact, same_dy, setting), expected, setting);
  }
  check_tangents(op, exact);

  const std::vector<Argument> repeating = transformed(exact, repeating_first_slice);
  const Outcome expected_repeating = by_definition(repeating, repeating_first_slice);
  const Setting broadcast{.storage = Storage::Broadcast};
  compare(run(op, repeating, same_dy, broadcast), expected_repeating, broadcast);
}

}  // namespace testing
