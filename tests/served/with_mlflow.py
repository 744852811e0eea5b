"""MLflow's scoring server, on a model that MLflow saved and loaded."""

import sys

import mlflow.pyfunc
import network
import numpy as np
from hosting import host
from mlflow.models import ModelSignature
from mlflow.pyfunc import scoring_server
from mlflow.types import Schema, TensorSpec


class Network(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return network.logits(model_input)


folder = f"{sys.argv[1]}.model"
signature = ModelSignature(Schema([TensorSpec(np.dtype("float32"), (-1, *network.SHAPE))]))
mlflow.pyfunc.save_model(folder, python_model=Network(), signature=signature, pip_requirements=[])
host(scoring_server.init(mlflow.pyfunc.load_model(folder)))
