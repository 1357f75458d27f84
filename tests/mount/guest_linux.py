"""The tests that lean hardest on how FUSE behaves, again on the oldest Linux that is supported."""

# flake8: noqa: F401
from test_page_cache import test_an_open_file_sees_a_change_that_keeps_size_and_mtime
from test_page_races import redfs, test_a_file_that_a_ring_has_grown_is_whole
from test_shared_writing import test_asynchronous_direct_reads_see_a_file_grow
