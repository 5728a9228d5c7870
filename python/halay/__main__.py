"""usage: python -m halay SCRIPT [ARGUMENTS...]
       python -m halay -m MODULE [ARGUMENTS...]

Runs a script as python would, except that `import horovod` gives Halay, and that process groups of
torch.distributed run on Halay if they ask for "gloo", "nccl" or the default. That also holds in the
Python processes that the script starts."""

import itertools
import os
import re
import sys


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    options = sys.orig_argv[1 : -len(arguments)]
    # They end in "-m", "halay", either of which may be joined to what is before it.
    joined = options.pop().removesuffix("halay") or options.pop()
    options += [joined[:-1]] if joined != "-m" else []
    later_flags = itertools.takewhile(re.compile("-[bBdEiIOPqsSuvx]+").fullmatch, arguments)
    if sys.flags.ignore_environment or sys.flags.no_site or set("EIS") & set("".join(later_flags)):
        sys.exit(
            "halay: python -m halay needs PYTHONPATH and site, so it cannot run with -E, -I or -S"
        )
    package = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.join(package, "_site"), os.environ.get("PYTHONPATH", "")]
    if os.path.dirname(package) == os.getcwd():  # The script itself would not find it there.
        folders.append(os.getcwd())
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.execv(sys.executable, [sys.executable, *options, *arguments])


if __name__ == "__main__":
    main()
