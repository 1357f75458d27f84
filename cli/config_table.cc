#include "cli/config_table.h"

#include <algorithm>
#include <filesystem>
#include <optional>

#include "absl/strings/str_join.h"
#include "cli/files.h"
#include "cli/values.h"

namespace redfs {
namespace {

std::optional<std::string> TextOf(const toml::node& node) {
  if (const auto* value = node.as_string()) return value->get();
  if (const auto* value = node.as_integer()) return fmt::format("{}", value->get());
  if (const auto* value = node.as_floating_point()) return fmt::format("{}", value->get());
  if (const auto* value = node.as_boolean()) return fmt::format("{}", value->get());
  return std::nullopt;
}

// The elements of an array, or else the node itself.
std::vector<const toml::node*> ItemsOf(const toml::node& node) {
  if (!node.is_array()) return {&node};
  std::vector<const toml::node*> items;
  for (const toml::node& item : *node.as_array()) items.push_back(&item);
  return items;
}

absl::StatusOr<std::string> ParseText(const std::string& text) {
  if (text.empty()) return BadInput("it is empty");
  if (std::ranges::any_of(text, [](unsigned char c) { return c < ' '; })) {
    return BadInput("it holds a control character; write a backslash as \\\\");
  }
  return text;
}

}  // namespace

absl::Status ConfigTable::ReadFile(const std::string& path, const Reader& reader) {
  ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path));
  toml::table top;
  try {
    top = toml::parse(text);
  } catch (const toml::parse_error& error) {
    return BadInput(
        "{}:{}: {}\nThe file must be TOML in UTF-8. Text and values with a unit need quotes, as "
        "in: size = \"64G\"",
        path, error.source().begin.line, error.description());
  }
  ConfigTable table(path, top);
  reader(table);
  return table.Finish();
}

void ConfigTable::ReadText(std::string_view key, std::string& target, Need need) {
  Read(key, target, ParseText, need);
}

void ConfigTable::ReadPath(std::string_view key, std::string& target, Need need) {
  const auto parse = [this](const std::string& text) -> absl::StatusOr<std::string> {
    RETURN_IF_ERROR(ParseText(text).status());
    if (text.starts_with('~')) return BadInput("'~' is not expanded here; write the path in full");
    return (std::filesystem::canonical(path_).parent_path() / text).lexically_normal().string();
  };
  Read(key, target, parse, need);
}

void ConfigTable::ReadFlag(std::string_view key, bool& target) {
  Read(key, target, [](const std::string& text) -> absl::StatusOr<bool> {
    const std::string word = NormalizeName(text);
    if (word != "true" && word != "false") return BadInput("'{}' is neither true nor false", text);
    return word == "true";
  });
}

void ConfigTable::ForEachValue(std::string_view key, Need need, bool allow_list,
                               const std::function<absl::Status(const std::string&)>& take) {
  const toml::node* node = Find(key, need);
  if (node == nullptr) return;
  const auto items = allow_list ? ItemsOf(*node) : std::vector{node};
  if (items.empty()) Fail(*node, key, "the list is empty");
  for (const toml::node* item : items) {
    const std::optional<std::string> text = TextOf(*item);
    const absl::Status status = text ? take(*text) : BadInput("expected a number or quoted text");
    if (!status.ok()) Fail(*item, key, std::string(status.message()));
  }
}

void ConfigTable::ForEachTable(std::string_view key, Need need, const Reader& reader) {
  const toml::node* node = Find(key, need);
  if (node == nullptr) return;
  const auto items = ItemsOf(*node);
  if (items.empty()) Fail(*node, key, "the list is empty");
  for (const toml::node* item : items) {
    if (!item->is_table()) return Fail(*item, key, fmt::format("expected a [{}] section", key));
    ConfigTable table(path_, *item->as_table());
    reader(table);
    status_.Update(table.Finish());
  }
}

const toml::node* ConfigTable::Find(std::string_view key, Need need) {
  if (std::ranges::count(known_keys_, key) == 0) known_keys_.emplace_back(key);
  const toml::node* found = nullptr;
  for (const auto& [name, node] : table_) {
    if (NormalizeName(name.str()) != key) continue;
    if (found != nullptr) Fail(node, key, "it is set twice");
    found = &node;
  }
  if (found == nullptr && need == Need::kRequired) Fail(table_, key, "it is missing; add it");
  return found;
}

void ConfigTable::Fail(const toml::node& node, std::string_view key, std::string_view problem) {
  status_.Update(BadInput("{}:{}: {}: {}", path_, node.source().begin.line, key, problem));
}

absl::Status ConfigTable::Finish() const {
  // An unknown key comes first, because a misspelt key is also a missing one.
  for (const auto& [name, node] : table_) {
    if (std::ranges::count(known_keys_, NormalizeName(name.str())) == 0) {
      return BadInput("{}:{}: unknown key '{}'; the keys here are: {}", path_,
                      name.source().begin.line, name.str(), absl::StrJoin(known_keys_, ", "));
    }
  }
  return status_;
}

}  // namespace redfs
