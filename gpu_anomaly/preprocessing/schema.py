"""The base class of a model's input schema, and the schema for numeric matrices."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from gpu_anomaly.execution.batching import MatrixPartition
from gpu_anomaly.execution.dataset import PartitionedDataset
from gpu_anomaly.execution.inputs import open_matrix_dataset
from gpu_anomaly.utils.frozen import FrozenState
from gpu_anomaly.utils.typing import LabelsLike, TableLike
from gpu_anomaly.utils.validation import ColumnNames, check_column_names, get_column_names


@dataclass(frozen=True, eq=False, kw_only=True)
class Schema(FrozenState):
    """A model's input columns, and the conversion of a table to the scorer's input."""

    if TYPE_CHECKING:  # subclasses define these as fields or as properties

        @property
        def n_columns(self) -> int:
            """The number of input columns that the model uses."""

        @property
        def names(self) -> ColumnNames: ...

    @property
    def n_features(self) -> int:
        """The number of features that the scorer receives."""
        raise NotImplementedError

    def open_dataset(
        self, X: TableLike, y: LabelsLike, device: str, estimator_name: str
    ) -> PartitionedDataset[Any]:
        """Convert `X` to the scorer's input. Mismatched columns raise ValueError immediately."""
        raise NotImplementedError

    def rename_columns(self, names: tuple[str, ...]) -> Self:
        """Return a copy whose used columns have these `names`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class MatrixSchema(Schema):
    """Numeric columns in a fixed order."""

    n_columns: int
    names: ColumnNames

    @property
    def n_features(self) -> int:
        return self.n_columns

    def check_consistency(self) -> None:
        if self.names is not None and len(self.names) != self.n_columns:
            raise ValueError(f"names must have length {self.n_columns}, got {len(self.names)}")

    def open_dataset(
        self, X: TableLike, y: LabelsLike, device: str, estimator_name: str
    ) -> PartitionedDataset[MatrixPartition]:
        if self.names is not None:
            # Report mismatched names before invalid dtypes.
            check_column_names(get_column_names(X), self.names)
        dataset = open_matrix_dataset(X, y, device, allow_columnar=True)
        check_feature_count(dataset.columns.count, self.n_columns, estimator_name)
        return dataset

    def rename_columns(self, names: tuple[str, ...]) -> Self:
        return replace(self, names=names)


def check_feature_count(actual: int, expected: int, estimator_name: str) -> None:
    if actual != expected:
        raise ValueError(
            f"X has {actual} features, "
            f"but {estimator_name} is expecting {expected} features as input."
        )
