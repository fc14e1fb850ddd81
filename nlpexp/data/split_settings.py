"""The settings of `dataset.` that hold out part of the labelled training data."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nlpexp.settings import Natural, Settings

MAX_FOLD_COUNT = 1_000


class SplitSettings(Settings):
    """Either `valid_fraction`, or `fold` of `fold_count`, replaces the default validation split."""

    valid_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    fold_count: Annotated[int, Field(ge=2, le=MAX_FOLD_COUNT)] | None = None
    fold: Natural | None = None

    @property
    def split_key(self) -> str | None:
        """The dotted key of the setting that selects the validation split, if one is set."""
        names = [name for name in ("valid_fraction", "fold_count") if getattr(self, name)]
        return f"dataset.{names[0]}" if names else None

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        count = self.fold_count
        if count is None and self.fold is not None:
            raise ValueError("dataset.fold requires the number of folds. Add dataset.fold_count=5")
        if count and self.valid_fraction:
            raise ValueError(
                "dataset.valid_fraction does not apply with dataset.fold_count, which validates "
                "on a fold. Leave one of them out."
            )
        if count and (self.fold is None or self.fold >= count):
            raise ValueError(
                f"dataset.fold_count={count} requires a dataset.fold from 0 to {count - 1}. "
                f"To train every fold, sweep: -m 'dataset.fold=range({count})'"
            )
        # `auto` is the validation split of a data set on the hub.
        if self.split_key and getattr(self, "valid", None) not in (None, "auto"):
            raise ValueError(
                f"{self.split_key} holds validation data out of the training data, so it does "
                "not apply with dataset.valid (valid_data= in Python). Leave one of them out."
            )
        return self
