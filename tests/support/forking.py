"""Starting the product's processes by fork, which spares each the seconds that importing its libraries takes."""

import os
import subprocess
import sys
import traceback
from unittest.mock import patch

from trainwright.backend import workers


class _Forked(subprocess.Popen):
    """`Popen` makes the pipes and does the waiting. Only the way in which the child comes to be is ours."""

    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *others):
        if args[: len(workers.PYTHON)] != list(workers.PYTHON):
            return super()._execute_child(args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *others)
        pipes = others[3:9]
        sys.stdout.flush()
        sys.stderr.flush()
        self.pid = os.fork()
        if not self.pid:
            _become(args[len(workers.PYTHON) + 1 :], dict(env or os.environ), cwd, pipes)
        self._child_created = True
        return self._close_pipe_fds(*pipes)


def _become(arguments, environment, folder, pipes):
    status = 1
    try:
        stdin, parents_stdin, parents_stdout, stdout, parents_stderr, stderr = pipes
        for number, descriptor in enumerate((stdin, stdout, stderr)):
            if descriptor != -1:
                os.dup2(descriptor, number)
        for descriptor in {parents_stdin, parents_stdout, parents_stderr} - {-1}:
            os.close(descriptor)
        sys.stdin = os.fdopen(0, closefd=False)  # multiprocessing has put an empty one in its place.
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder or ".")
        workers.run(*arguments)
        status = 0
    except SystemExit as ending:
        print(ending.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def forking_workers():
    return patch.object(subprocess, "Popen", _Forked)
