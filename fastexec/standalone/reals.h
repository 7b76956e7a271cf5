// Reads a double from text, whatever the program's locale is.

#pragma once

#include <charconv>
#include <version>

#ifndef __cpp_lib_to_chars
#include <locale.h>
#ifdef __APPLE__
#include <xlocale.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <string>
#endif

namespace fastexec {

// As std::from_chars, which the C++ library of clang and macOS has for integers only.
inline std::from_chars_result read_real(const char* first, const char* last, double& value) {
#ifdef __cpp_lib_to_chars
  return std::from_chars(first, last, value);
#else
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  // strtod would also take spaces, a plus sign and hexadecimal digits, and would read beyond `last`.
  const auto is_foreign = [](char each) {
    return std::string_view("0123456789+-.eEInfityNa").find(each) == std::string_view::npos;
  };
  const std::string text(first, std::find_if(first, last, is_foreign));
  char* end;
  value = strtod_l(text.c_str(), &end, plain);
  if (end == text.c_str() || text[0] == '+') return {first, std::errc::invalid_argument};
  return {first + (end - text.c_str()), std::errc()};
#endif
}

}  // namespace fastexec
