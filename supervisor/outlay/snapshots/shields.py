"""What a sandbox must hide or protect, since a snapshot could not put it back."""

import functools
import os
from collections.abc import Mapping

from outlay.snapshots.care import Care, Carer
from outlay_protocol.messages import Shields
from outlay_workers.files.git import Repository


class Shielding:
    def __init__(self, carer: Carer, repository: Repository | None) -> None:
        self._carer, self._repository = carer, repository

    def around(self, left: Mapping[str, Care]) -> Shields:
        """`left` is what the last snapshot left out."""
        carer, repository = self._carer, self._repository
        hidden, read_only = (
            [carer.place(path) for path, its in left.items() if its is care]
            for care in (Care.HIDDEN, Care.READ_ONLY)
        )
        if repository and any(map(repository.is_only_staged, hidden)):  # `git diff` could print it.
            hidden.append(str(repository.top / ".git"))
        else:
            read_only += self._git_folders
        if carer.by_rule("", is_folder=False):  # A rule covers all that there could be.
            read_only.append(str(carer.root))
        return Shields([*map(os.fsencode, hidden)], [*map(os.fsencode, read_only)])

    @functools.cached_property
    def _git_folders(self) -> list[str]:
        """Those that git needs from outside, for a worktree or for one part of a project."""
        repository, root = self._repository, self._carer.root
        if not (repository and repository.is_genuine):
            return []
        is_part_of_it = repository.top == root or repository.tracks(str(root))
        if not is_part_of_it or self._carer.hides_history(repository.files):
            return []
        places = {repository.top / ".git", repository.common_folder}
        return [str(place) for place in places if not place.is_relative_to(root)]
