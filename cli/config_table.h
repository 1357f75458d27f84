// Typed access to one table of a TOML file.
#pragma once

#include <toml++/toml.h>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace redfs {

// Keys match in any letter case. Calls do not fail: Finish() reports the first thing that was
// wrong, and that includes a key which nobody asked for.
class ConfigTable {
 public:
  enum class Need { kOptional, kRequired };
  using Reader = std::function<void(ConfigTable&)>;

  // Parses the file, and passes its top table to `reader`.
  static absl::Status ReadFile(const std::string& path, const Reader& reader);

  // If the key is there, sets `target` to `parse(text of its value)`, which is a StatusOr.
  template <typename T, typename Parse>
  void Read(std::string_view key, T& target, Parse parse, Need need = Need::kOptional) {
    ForEachValue(key, need, /*allow_list=*/false, [&](const std::string& text) -> absl::Status {
      ASSIGN_OR_RETURN(target, parse(text));
      return absl::OkStatus();
    });
  }

  void ReadText(std::string_view key, std::string& target, Need need = Need::kOptional);
  void ReadPath(std::string_view key, std::string& target, Need need = Need::kOptional);
  void ReadFlag(std::string_view key, bool& target);

  // Calls `take` with the text of the key's value, or of each value in its list.
  void ForEachValue(std::string_view key, Need need, bool allow_list,
                    const std::function<absl::Status(const std::string&)>& take);

  // Calls `reader` for [key], or for each [[key]].
  void ForEachTable(std::string_view key, Need need, const Reader& reader);

 private:
  ConfigTable(const std::string& path, const toml::table& table) : path_(path), table_(table) {}

  const toml::node* Find(std::string_view key, Need need);
  void Fail(const toml::node& node, std::string_view key, std::string_view problem);
  absl::Status Finish() const;

  const std::string& path_;
  const toml::table& table_;
  std::vector<std::string> known_keys_;
  absl::Status status_;
};

}  // namespace redfs
