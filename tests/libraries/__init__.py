import pytest

pytest.register_assert_rewrite("tests.libraries.providers", "tests.libraries.recipes")
