// What a program accepts on its command line. The parser, the help, the manual pages and the shell
// completion are all made from this one description.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/status.h"

namespace redfs {

struct Argument {
  std::string name;  // "DIR" is a positional argument; "--size" and "-o,--options" are options.
  std::string type;  // How help shows an option's value: "SIZE", or choices as in "fuse|ring".
  std::string help;
  // A bool makes a flag, and a vector an argument that may be repeated. What a string holds at the
  // start is its default. A positional argument is required, unless its target is an optional.
  std::variant<bool*, std::string*, std::optional<std::string>*, std::vector<std::string>*> target;

  bool positional() const { return !name.starts_with('-'); }
};

// A program, or one of its subcommands.
struct CommandLine {
  using Target = decltype(Argument::target);

  std::string name;
  std::string summary;
  std::string footer;  // Ends the help: details and examples.
  std::vector<Argument> arguments;
  std::list<CommandLine> subcommands;
  std::function<absl::Status()> run;  // Empty if one of the subcommands must be chosen.

  CommandLine& AddSubcommand(const char* its_name, const char* its_summary, const char* its_footer);

  // Makes a Command, for the caller to point arguments at. Its Run() is called if this is chosen.
  template <typename Command>
  Command& Bind() {
    auto command = std::make_shared<Command>();
    run = [command] { return command->Run(); };
    return *command;
  }

  void AddPositional(const char* its_name, Target target, const char* help);
  void AddOption(const char* flag, const char* type, Target target, const char* help);
  void AddFlag(const char* flag, bool* target, const char* help);
  void AddJsonFlag(bool* json);
  // SOURCE and --keyfile, as ResolveCluster() takes them.
  void AddCluster(std::string* source, std::string* key_file);
};

inline constexpr const char* kSourceHelp =
    "DIR/cluster.toml, or HOST:PORT[,HOST:PORT] with a key file";

struct ExitCodes {
  int usage = 2;
  int failure = 1;
};

// Fills the targets, runs the chosen command, prints its error, and returns the exit status. The
// values of an option whose type is "LIST" are split at commas.
int RunCommandLine(const CommandLine& program, ExitCodes codes, int argc, char** argv);

}  // namespace redfs
