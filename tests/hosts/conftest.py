import pytest

pytest.register_assert_rewrite("group.kills", "group.scripted_job")
