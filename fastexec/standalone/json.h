// A strict reader of JSON, which also takes NaN and Infinity as Python writes them.

#pragma once

#include <charconv>
#include <cstring>
#include <deque>

#include "core/program.h"
#include "reals.h"

namespace fastexec {

// A value in a JsonDocument, which must outlive it. Asking for another kind than it has throws.
class Json {
 public:
  bool is_none() const { return kind_ == kNull; }
  bool is_text() const { return kind_ == kText; }
  bool boolean() const { return as(kBoolean, "true or false").integer_; }
  Index integer() const { return as(kInteger, "an integer").integer_; }
  double real() const { return kind_ == kInteger ? integer_ : as(kReal, "a number").real_; }
  std::string_view text() const { return {as(kText, "a string").text_, size_}; }
  std::span<const Json> items() const { return {as(kList, "a list").items_, size_}; }
  size_t size() const { return items().size(); }
  // Keys and values in turn.
  std::span<const Json> members() const { return {as(kObject, "an object").items_, size_}; }

  Json operator[](int at) const {
    require(size_t(at) < size(), "a row is too short");
    return items_[at];
  }

  std::optional<Json> find(std::string_view key) const {
    const auto all = members();
    for (size_t at = 0; at < all.size(); at += 2) {
      if (all[at].text() == key) return all[at + 1];
    }
    return std::nullopt;
  }

  Json operator[](const char* key) const {
    const std::optional<Json> found = find(key);
    require(found.has_value(), "the key \"", key, "\" is missing");
    return *found;
  }

 private:
  friend class JsonDocument;
  enum Kind : uint32_t { kNull, kBoolean, kInteger, kReal, kText, kList, kObject };

  const Json& as(Kind kind, const char* name) const {
    require(kind_ == kind, "expected ", name);
    return *this;
  }

  Kind kind_ = kNull;
  uint32_t size_ = 0;
  union {
    Index integer_ = 0;
    double real_;
    const char* text_;
    const Json* items_;
  };
};

// Strings without escapes stay in the source, so that must outlive the document. It must be shorter than 4 GB.
class JsonDocument {
 public:
  explicit JsonDocument(std::string_view source) : rest_(source), root_(value(0)) {
    skip_spaces();
    require(rest_.empty(), "its JSON goes on after its end");
  }

  Json root() const { return root_; }

 private:
  static constexpr int kDeepest = 64;
  static constexpr size_t kItemsInBlock = 4096;

  void skip_spaces() {
    while (!rest_.empty() && (rest_[0] == ' ' || rest_[0] == '\n' || rest_[0] == '\t' || rest_[0] == '\r')) {
      rest_.remove_prefix(1);
    }
  }

  bool take(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  bool take_sign(std::string_view sign) {
    skip_spaces();
    return take(sign);
  }

  Json value(int depth) {
    require(depth < kDeepest, "its JSON is nested too deeply");
    if (take_sign("[")) return container(Json::kList, "]", depth);
    if (take("{")) return container(Json::kObject, "}", depth);
    if (take("\"")) return string();
    Json made;
    if (take("null")) return made;
    made.kind_ = Json::kBoolean;
    made.integer_ = take("true");
    return made.integer_ || take("false") ? made : number();
  }

  Json number() {
    Json made;
    const char *first = rest_.data(), *last = first + rest_.size();
    std::from_chars_result read = std::from_chars(first, last, made.integer_);
    made.kind_ = Json::kInteger;
    if (read.ec != std::errc() || (read.ptr != last && (*read.ptr == '.' || *read.ptr == 'e' || *read.ptr == 'E'))) {
      read = read_real(first, last, made.real_);
      made.kind_ = Json::kReal;
    }
    require(read.ec == std::errc(), "its JSON is malformed");
    rest_.remove_prefix(read.ptr - first);
    return made;
  }

  // After the opening quote.
  Json string() {
    std::string_view text = plain_characters();
    if (rest_[0] == '\\') {
      std::string& unescaped = strings_.emplace_back(text);
      while (take("\\")) {
        unescape(unescaped);
        unescaped += plain_characters();
      }
      text = unescaped;
    }
    rest_.remove_prefix(1);
    Json made;
    made.kind_ = Json::kText, made.size_ = text.size(), made.text_ = text.data();
    return made;
  }

  // Up to the next quote or backslash.
  std::string_view plain_characters() {
    const auto end = std::find_if(rest_.begin(), rest_.end(), [](char each) { return each == '"' || each == '\\'; });
    require(end != rest_.end(), "its JSON ends in a string");
    const std::string_view found(rest_.begin(), end);
    rest_.remove_prefix(found.size());
    return found;
  }

  // The writer uses \u only for control characters. All others are there as UTF-8.
  void unescape(std::string& text) {
    constexpr std::string_view letters = "\"\\/bfnrt", meanings = "\"\\/\b\f\n\r\t";
    if (take("u")) {
      unsigned code = 0;
      const bool is_whole =
          rest_.size() >= 4 && std::from_chars(&rest_[0], &rest_[0] + 4, code, 16).ptr == &rest_[0] + 4;
      require(is_whole && code < 0x80, "its JSON has an unknown escape");
      text += char(code);
      rest_.remove_prefix(4);
      return;
    }
    const size_t at = rest_.empty() ? letters.npos : letters.find(rest_[0]);
    require(at != letters.npos, "its JSON has an unknown escape");
    text += meanings[at];
    rest_.remove_prefix(1);
  }

  // After the opening bracket.
  Json container(Json::Kind kind, std::string_view closing, int depth) {
    const size_t first = open_.size();
    for (bool goes_on = !take_sign(closing); goes_on; goes_on = !take_sign(closing)) {
      require(open_.size() == first || take(","), "its JSON is malformed");
      if (kind == Json::kObject) {
        require(take_sign("\""), "its JSON is malformed");
        open_.push_back(string());
        require(take_sign(":"), "its JSON is malformed");
      }
      const Json item = value(depth + 1);
      open_.push_back(item);
    }
    const size_t count = open_.size() - first;
    if (blocks_.empty() || blocks_.back().capacity() - blocks_.back().size() < count) {
      blocks_.emplace_back().reserve(std::max(count, kItemsInBlock));
    }
    std::vector<Json>& block = blocks_.back();
    Json made;
    made.kind_ = kind, made.size_ = count, made.items_ = block.data() + block.size();
    block.insert(block.end(), open_.begin() + first, open_.end());
    open_.resize(first);
    if (kind == Json::kObject) require_distinct_keys(made.members());
    return made;
  }

  // Python's reader would take the last of two, and must see the program that was checked here.
  static void require_distinct_keys(std::span<const Json> members) {
    std::vector<std::string_view> keys;
    for (size_t at = 0; at < members.size(); at += 2) keys.push_back(members[at].text());
    std::sort(keys.begin(), keys.end());
    require(std::adjacent_find(keys.begin(), keys.end()) == keys.end(), "its JSON repeats a key");
  }

  std::string_view rest_;
  std::vector<Json> open_;                 // the items so far of the containers that are being read
  std::vector<std::vector<Json>> blocks_;  // those of the others; a block never grows beyond its capacity
  std::deque<std::string> strings_;
  Json root_;
};

}  // namespace fastexec
