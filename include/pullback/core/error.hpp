// The one exception type, and the way its messages are put together.
#pragma once

#include <initializer_list>
#include <ostream>
#include <pullback/core/scalar.hpp>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace pullback {

class PULLBACK_VISIBLE Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline std::ostream& operator<<(std::ostream& out, DType type) { return out << name_of(type); }

namespace detail {

/// A reference to anything printable, so that all messages share one formatting function.
class Printable {
 public:
  Printable(const char* text)
      : value_(text), print_([](std::ostream& out, const void* p) { out << static_cast<const char*>(p); }) {}
  template <class T>
    requires(!std::is_array_v<T>)
  Printable(const T& value)
      : value_(&value), print_([](std::ostream& out, const void* p) { out << *static_cast<const T*>(p); }) {}

  void print(std::ostream& out) const { print_(out, value_); }

 private:
  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

PULLBACK_NOINLINE inline std::string join(std::initializer_list<Printable> parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  for (const Printable& part : parts) part.print(text);
  return text.str();
}

[[noreturn, gnu::cold]] PULLBACK_NOINLINE inline void raise(std::string_view op,
                                                            std::initializer_list<Printable> parts) {
  throw Error(join({op, ": ", join(parts)}));
}

}  // namespace detail

/// Throws `Error("op: parts...")`. A message gives the rule that was broken and the values that broke it.
template <class... Parts>
[[noreturn]] PULLBACK_INLINE void fail(std::string_view op, const Parts&... parts) {
  detail::raise(op, {parts...});
}

}  // namespace pullback
