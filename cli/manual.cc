#include "cli/manual.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace redfs {
namespace {

using Visitor = std::function<void(const std::string& words, const CommandLine&)>;

// `words` are what one types to reach `command`.
void ForEachCommand(const std::string& words, const CommandLine& command, const Visitor& visit) {
  visit(words, command);
  for (const CommandLine& subcommand : command.subcommands) {
    ForEachCommand(words + " " + subcommand.name, subcommand, visit);
  }
}

// Safe at the start of a line too.
std::string Roff(const std::string& text) {
  return "\\&" +
         absl::StrReplaceAll(
             text, {{"\\", "\\e"}, {"-", "\\-"}, {"'", "\\(aq"}, {"`", "\\(ga"}, {"\n", "\n\\&"}});
}

std::string Synopsis(const std::string& words, const CommandLine& command) {
  std::string text = "\\fB" + Roff(words) + "\\fR";
  if (!command.subcommands.empty()) text += " \\fISUBCOMMAND\\fR ...";
  bool has_options = false;
  for (const Argument& argument : command.arguments) {
    has_options = has_options || !argument.positional();
    if (!argument.positional()) continue;
    const std::string name = "\\fI" + Roff(argument.name) + "\\fR";
    if (std::holds_alternative<std::optional<std::string>*>(argument.target)) {
      text += " [" + name + "]";
    } else {
      const bool repeats = std::holds_alternative<std::vector<std::string>*>(argument.target);
      text += " " + name + (repeats ? "..." : "");
    }
  }
  return has_options ? text + " [\\fIOPTIONS\\fR]" : text;
}

std::string Details(const CommandLine& command) {
  std::string text = Roff(command.summary) + ".\n";
  for (const Argument& argument : command.arguments) {
    std::string help = argument.help;
    const auto* const value = std::get_if<std::string*>(&argument.target);
    if (value != nullptr && !(*value)->empty()) help += " (default " + **value + ")";
    text += fmt::format(".TP\n\\fB{}\\fR \\fI{}\\fR\n{}\n",
                        Roff(absl::StrReplaceAll(argument.name, {{",", ", "}})),
                        Roff(argument.type), Roff(help));
  }
  if (!command.footer.empty()) text += fmt::format(".PP\n.nf\n{}\n.fi\n", Roff(command.footer));
  return text;
}

constexpr const char* kCompletionTemplate =
    R"(# bash completion for @PROGRAM@. In zsh, run `autoload -U bashcompinit && bashcompinit` first.

# Sets subcommands, options, and the array choices: for each option that takes a value, its words.
_@PROGRAM@_describe() {
  case $1 in
@CASES@  esac
}

_@PROGRAM@() {
  local command=@PROGRAM@ subcommands options word
  local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
  local -A choices
  _@PROGRAM@_describe "$command"
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    if [[ -n $word && " $subcommands " == *" $word "* ]]; then
      command+=" $word"
      _@PROGRAM@_describe "$command"
    fi
  done
  local words=$subcommands
  if [[ $previous == -* && -n ${choices[$previous]+set} ]]; then
    words=${choices[$previous]}
  elif [[ $current == -* ]]; then
    words=$options
  fi
  # With no words, the shell completes a path.
  # shellcheck disable=SC2207
  COMPREPLY=($(compgen -W "$words" -- "$current"))
}

complete -o default -F _@PROGRAM@ @PROGRAM@
)";

std::string CompletionCase(const std::string& words, const CommandLine& command) {
  std::vector<std::string> subcommands;
  std::vector<std::string> options = {"--help"};
  std::vector<std::string> choices;
  for (const CommandLine& subcommand : command.subcommands) subcommands.push_back(subcommand.name);
  for (const Argument& argument : command.arguments) {
    if (argument.positional()) continue;
    const bool has_choices = argument.type.find('|') != std::string::npos;
    const std::string values = has_choices ? absl::StrReplaceAll(argument.type, {{"|", " "}}) : "";
    for (const absl::string_view flag : absl::StrSplit(argument.name, ',')) {
      options.emplace_back(flag);
      if (std::holds_alternative<bool*>(argument.target)) continue;
      choices.push_back(fmt::format("[{}]='{}'", options.back(), values));
    }
  }
  return fmt::format("    '{}') subcommands='{}' options='{}' choices=({}) ;;\n", words,
                     absl::StrJoin(subcommands, " "), absl::StrJoin(options, " "),
                     absl::StrJoin(choices, " "));
}

}  // namespace

std::string ManualPage(const CommandLine& program) {
  std::string page = fmt::format(
      ".TH \"{0}\" 8 \"\" \"RedFS {1}\"\n.SH NAME\n{0} \\- {2}\n.SH SYNOPSIS\n{3}\n"
      ".SH DESCRIPTION\n{4}",
      program.name, REDFS_VERSION, program.summary, Synopsis(program.name, program),
      Details(program));
  if (!program.subcommands.empty()) page += ".SH SUBCOMMANDS\n";
  ForEachCommand(program.name, program, [&](const std::string& words, const CommandLine& command) {
    if (&command == &program || !command.run) return;
    page += fmt::format(".SS \"{}\"\n{}\n.PP\n{}", Roff(words), Synopsis(words, command),
                        Details(command));
  });
  return page +
         ".SH SEE ALSO\n.BR redfs (8),\n.BR mount.redfuse (8),\n"
         "and the pages in /usr/share/doc/redfs, of which usage.md has the configuration files.\n";
}

std::string BashCompletion(const CommandLine& program) {
  std::string cases;
  ForEachCommand(program.name, program, [&](const std::string& words, const CommandLine& command) {
    cases += CompletionCase(words, command);
  });
  return absl::StrReplaceAll(kCompletionTemplate,
                             {{"@PROGRAM@", program.name}, {"@CASES@", cases}});
}

}  // namespace redfs
