from .binning import MOST_BINS as MOST_BINS
from .data import HorizonGrid as HorizonGrid
from .data import StackedRows as StackedRows
from .data import TrainingData as TrainingData
from .model import TabularModel as TabularModel
from .preprocessing import independent_columns as independent_columns
from .scikit_learn import SklearnModel as SklearnModel
from .search import inner_folds as inner_folds
