"""A small space for the tests of `@tuner.autotune`."""

CHUNKS = [{"chunk": chunk} for chunk in (2, 4, 8, 16)]


def failures(store):
    return {
        one.config["chunk"]: one.outcome for key in store.searched() for one in store.trials(key) if one.error
    }
