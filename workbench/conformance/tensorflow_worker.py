"""The script that makes a sweep's TensorFlow calls: from the file of calls to a file of arrays and refusals."""

import pickle
import sys
from operator import attrgetter
from pathlib import Path


def main(questions: str, answers: str) -> None:
    import tensorflow as tf

    results = []
    for name, args, kwargs in pickle.loads(Path(questions).read_bytes()):
        function = attrgetter(name)(tf)
        try:
            results.append(function(*args, **kwargs).numpy())
        except (tf.errors.OpError, ValueError) as error:
            results.append(str(error).rpartition("}} ")[2].strip())
    Path(answers).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
