# The public names. What `adapters` needs beyond them is in internal.pyi.
from .devices import pick_device as pick_device
from .errors import FeatcacheError as FeatcacheError
from .extraction.arrays import from_arrays as from_arrays
from .extraction.extract import extract as extract
from .prompts.add import add_prompts as add_prompts
from .records import Columns as Columns
from .reporting import Progress as Progress
from .reporting import on_progress as on_progress
from .sharing.export import export as export
from .sharing.merging.merge import merge as merge
from .sources.datasets.manifests import datasets as datasets
from .store.cache import Cache as Cache
from .store.inspection import info as info
from .store.inspection import verify as verify
