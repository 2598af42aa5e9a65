"""What a worker's environment says about its steps' pods and storage."""

import os
from dataclasses import dataclass
from typing import Self

RESOURCE_SCOPES = ("namespace", "cluster")


@dataclass(frozen=True)
class StepSettings:
    # Where artifacts and logs are kept: a bucket's URL, or a directory.
    storage: str = ""
    # The Secret whose keys are the environment variables with which a pod reaches the storage.
    storage_secret: str = ""
    # An image that has Perdure, for the containers that move artifacts.
    helper_image: str = ""
    # How far resource steps may reach: one of RESOURCE_SCOPES, or empty for nowhere.
    resources: str = ""

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**{name: os.environ.get(f"PERDURE_{name.upper()}", "") for name in cls.__dataclass_fields__})
