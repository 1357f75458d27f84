// Only this file includes CLI11, which is slow to compile.

#include "cli/command_line.h"

#include <CLI/CLI.hpp>
#include <cstdio>
#include <filesystem>

namespace redfs {
namespace {

void Declare(CLI::App& app, const Argument& argument, bool* target) {
  app.add_flag(argument.name, *target, argument.help);
}

void Declare(CLI::App& app, const Argument& argument, std::string* target) {
  app.add_option(argument.name, *target, argument.help)
      ->type_name(argument.type)
      ->required(argument.positional())
      ->capture_default_str();
}

void Declare(CLI::App& app, const Argument& argument, std::optional<std::string>* target) {
  app.add_option_function<std::string>(
         argument.name, [target](const std::string& text) { *target = text; }, argument.help)
      ->type_name(argument.type);
}

void Declare(CLI::App& app, const Argument& argument, std::vector<std::string>* target) {
  app.add_option(argument.name, *target, argument.help)
      ->type_name(argument.type)
      ->required(argument.positional())
      ->allow_extra_args(argument.positional())
      ->delimiter(argument.type == "LIST" ? ',' : '\0');
}

void Declare(CLI::App& app, const CommandLine& command, const CommandLine*& chosen) {
  app.footer(command.footer);
  for (const Argument& argument : command.arguments) {
    std::visit([&](auto* target) { Declare(app, argument, target); }, argument.target);
  }
  if (command.run) app.callback([&] { chosen = &command; });
  if (!command.subcommands.empty()) app.require_subcommand(0, 1);
  for (const CommandLine& subcommand : command.subcommands) {
    Declare(*app.add_subcommand(subcommand.name, subcommand.summary), subcommand, chosen);
  }
}

absl::Status Run(const CommandLine& command) {
  try {
    RETURN_IF_ERROR(command.run());
  } catch (const std::filesystem::filesystem_error& error) {
    return ErrnoError(error.code().value(), error.path1().string());
  } catch (const std::system_error& error) {
    return absl::UnknownError(error.what());
  }
  if (fflush(stdout) != 0 || ferror(stdout) != 0) return ErrnoError(errno, "standard output");
  return absl::OkStatus();
}

}  // namespace

CommandLine& CommandLine::AddSubcommand(const char* its_name, const char* its_summary,
                                        const char* its_footer) {
  subcommands.push_back({.name = its_name, .summary = its_summary, .footer = its_footer});
  return subcommands.back();
}

void CommandLine::AddPositional(const char* its_name, Target target, const char* help) {
  AddOption(its_name, "", target, help);
}

void CommandLine::AddOption(const char* flag, const char* type, Target target, const char* help) {
  arguments.push_back({.name = flag, .type = type, .help = help, .target = target});
}

void CommandLine::AddFlag(const char* flag, bool* target, const char* help) {
  AddOption(flag, "", target, help);
}

void CommandLine::AddJsonFlag(bool* json) { AddFlag("--json", json, "Print JSON"); }

void CommandLine::AddCluster(std::string* source, std::string* key_file) {
  AddPositional("SOURCE", source, kSourceHelp);
  AddOption("--keyfile", "FILE", key_file, "The cluster key");
}

int RunCommandLine(const CommandLine& program, ExitCodes codes, int argc, char** argv) {
  CLI::App app(program.summary, program.name);
  app.set_version_flag("-V,--version", "redfs " REDFS_VERSION);
  const CommandLine* chosen = nullptr;
  Declare(app, program, chosen);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : codes.usage;
  }
  if (chosen == nullptr) {
    fmt::print(stderr, "{}", app.help());
    return codes.usage;
  }
  const absl::Status status = Run(*chosen);
  if (status.ok()) return 0;
  fmt::print(stderr, "{}: {}\n", program.name, status);
  return codes.failure;
}

}  // namespace redfs
