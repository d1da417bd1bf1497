"""Print the script for tab completion. In ~/.bashrc: eval "$(shardsweep completion bash)"."""

import argparse

# bash splits words at `=` and `:`, so the line is split again here, and only a word's last part is replaced.
_BASH = r"""
_shardsweep() {
  local line=${COMP_LINE:0:COMP_POINT} words word found
  read -ra words <<<"$line"
  [[ $line == *' ' ]] && words+=('')
  word=${words[${#words[@]} - 1]}
  COMPREPLY=()
  while IFS= read -r found; do
    [[ $found == *[=.] ]] && compopt -o nospace
    COMPREPLY+=("${found:${#word} - ${#2}}")
  done < <("$1" _complete "${words[@]:1}" 2>/dev/null)
}
complete -o default -F _shardsweep shardsweep
"""
_ZSH = r"""
_shardsweep() {
  local -a found=(${(f)"$($words[1] _complete "${(@Q)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then
    compadd -Q -S '' -- ${(M)found:#*[=.]}
    compadd -Q -- ${found:#*[=.]}
  else
    compset -P '*='
    _files
  fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _shardsweep shardsweep
"""
_SCRIPTS = {"bash": _BASH, "zsh": _ZSH}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=_SCRIPTS)


def main(args: argparse.Namespace) -> int:
    print(_SCRIPTS[args.shell].strip())
    return 0
