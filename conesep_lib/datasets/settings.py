"""The settings that say which data is read, and what noise it gets. `Config` adds the rest."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from conesep_lib.errors import ConeSepError

BUILT_IN = ("wardrobe", "wardrobe_pairs")
NOISES = ("mixed", "hard", "realistic", "by_image")

DatasetName = Literal["wardrobe", "wardrobe_pairs", "shoes", "fashioniq", "cirr", "karpathy", "table", "embeddings"]
Columns = tuple[()] | tuple[str, str] | tuple[str, str, str]
Share = Annotated[float, Field(ge=0, le=1, description="a number from 0 to 1, written with a point, such as 0.8")]


class DataSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    sigma: Share = 0.2
    noise: str = "mixed"
    dataset: DatasetName = "wardrobe"
    data_root: str = ""
    encoding: str = "utf-8"
    columns: Annotated[Columns, Field(description="three names, as in from,change,to, or two, as in photo,title")] = ()
    image_folder: str = ""
    missing_images: Literal["error", "skip"] = "error"
    gallery: Literal["original", "val"] = "original"
    exclude_reference: bool = True
    holdout: Annotated[float, Field(ge=0, le=0.5, description="a number from 0 to 0.5, such as 0.2")] = 0.0

    def check_combination(self) -> None:
        if self.dataset not in BUILT_IN and not self.data_root:
            raise ConeSepError(f"data_root: dataset {self.dataset!r} needs it. Add -p data_root PATH.")
        if self.dataset in BUILT_IN and self.data_root:
            raise ConeSepError(f"data_root: {self.dataset} is built in. Leave it empty, or say which dataset it holds.")
        if self.dataset != "fashioniq" and (self.gallery != "original" or not self.exclude_reference):
            raise ConeSepError("gallery, exclude_reference: only fashioniq has a choice. Leave them out.")
        if self.dataset != "table" and (self.columns or self.image_folder or self.encoding != "utf-8"):
            raise ConeSepError("encoding, columns, image_folder: only a table has them. Leave them out.")
        if self.dataset == "embeddings" and self.noise == "realistic":
            raise ConeSepError("noise: realistic rewrites texts, and embeddings have none. Use mixed or hard.")

    @field_validator("*", mode="before")
    @classmethod
    def _as_papermill_sends_it(cls, value: Any, info: Any) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name].annotation is not bool:
            raise ValueError("it is not a yes-or-no setting")
        return str(value) if isinstance(value, Path) else value

    @field_validator("columns", mode="before")
    @classmethod
    def _separated_by_commas(cls, names: Any) -> Any:
        return (names.split(",") if names else ()) if isinstance(names, str) else names

    @field_validator("data_root")
    @classmethod
    def _absolute(cls, path: str) -> str:
        """An absolute path lets a run folder be resumed from any working directory."""
        return str(Path(path).expanduser().absolute()) if path else ""
