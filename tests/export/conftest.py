import pytest

from support import tiny


@pytest.fixture(scope="session")
def base_of(tmp_path_factory):
    """Tiny models, made once. Tests that change one copy it first."""
    made = {}

    def base(architecture="llama", dtype="float32", **overrides):
        key = repr((architecture, dtype, overrides))
        if key not in made:
            made[key] = tiny.make_model(tmp_path_factory.mktemp(architecture), architecture, dtype, **overrides)
        return made[key]

    return base
