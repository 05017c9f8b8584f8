from . import cases as cases
from . import conformance as conformance
from . import qat as qat
from .bench import Bench as Bench
from .errors import AccuracyWarning as AccuracyWarning
from .errors import WorkbenchError as WorkbenchError
from .loading import diff as diff
from .loading import load as load
from .loading import load_demo as load_demo
from .loading import op_frequencies as op_frequencies
from .passes.padding import explicit_padding as explicit_padding
from .quant.calibrators import MSE as MSE
from .quant.calibrators import Entropy as Entropy
from .quant.calibrators import MinMax as MinMax
from .quant.calibrators import Percentile as Percentile
from .quant.recipe import Recipe as Recipe
from .quant.refinements import CorrectBias as CorrectBias
from .quant.refinements import Equalize as Equalize
from .quant.refinements import OptimizeRounding as OptimizeRounding
from .quant.scheme import Scheme as Scheme
from .quant.stats import Stats as Stats
from .quant.target import OpRule as OpRule
from .quant.target import Target as Target
from .quant.targets.ethos_u import EthosU as EthosU
from .views.compare import compare as compare
from .views.padding import padding_explorer as padding_explorer

__version__: str
