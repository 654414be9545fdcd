from pydantic import BaseModel, ConfigDict


class Model(BaseModel):
    """Takes Python's names and the manifest's, and passes on the fields that it does not know."""

    model_config = ConfigDict(
        validate_by_name=True, serialize_by_alias=True, extra="allow", defer_build=True
    )
