"""Read the workspace from a ws_config.json, and submit a job to it."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from latentloom.system.errors import UserError, listing
from latentloom.system.json_files import read_json

_Name = Annotated[str, Field(pattern=r"^\S+$")]


class Workspace(BaseModel):
    model_config = ConfigDict(extra="forbid")

    subscription_id: _Name
    resource_group: _Name
    workspace_name: _Name
    compute: _Name
    nproc_per_node: int = Field(ge=1)

    @classmethod
    def read(cls, file: Path) -> "Workspace":
        try:
            return cls.model_validate(read_json(file))
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
            keys = ", ".join(cls.model_fields)
            raise UserError(f"{file} must have exactly {keys}:{listing(faults)}") from None

    def submit(self, job_file: Path) -> tuple[str, str]:
        """Upload the job's code and local inputs. Returns the job's name and its studio URL."""
        from azure.ai.ml import MLClient, load_job
        from azure.ai.ml.exceptions import MlException
        from azure.core.exceptions import AzureError, ClientAuthenticationError
        from azure.identity import (
            AzureCliCredential,
            ChainedTokenCredential,
            DefaultAzureCredential,
        )

        # The default credential alone would prefer a virtual machine's identity to the user's.
        credential = ChainedTokenCredential(AzureCliCredential(), DefaultAzureCredential())
        client = MLClient(
            credential, self.subscription_id, self.resource_group, self.workspace_name
        )
        try:
            job = client.jobs.create_or_update(load_job(job_file))
        except ClientAuthenticationError as error:
            raise UserError(f"Azure does not know you. Run `az login`.\n{error}") from None
        except (AzureError, MlException) as error:
            raise UserError(f"Azure did not take {job_file}: {error}") from None
        return job.name, job.studio_url
