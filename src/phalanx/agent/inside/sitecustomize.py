"""Python imports this at start-up, from the root of the runtime folder that agents put on PYTHONPATH."""

import os
import sys


def _enter() -> None:
    from importlib.machinery import PathFinder

    runtime = os.path.dirname(__file__)
    usable = sys.hexversion >= 0x030A0000
    if usable:
        import phalanx

    sys.path[:] = [entry for entry in sys.path if entry != runtime]
    if (shadowed := PathFinder.find_spec("sitecustomize")) and shadowed.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(shadowed)
        try:
            shadowed.loader.exec_module(module)
        except Exception as error:  # As in plain Python, it must not stop the program.
            print(f"Error in sitecustomize: {error!r}", file=sys.stderr)
    if usable:
        # The parts that do not travel, such as the command line, come from the job's own install if it has one.
        if installed := PathFinder.find_spec("phalanx"):
            phalanx.__path__.extend(installed.submodule_search_locations or ())
        from phalanx.agent.inside import entry

        entry.enter()


_enter()
