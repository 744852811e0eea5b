"""KServe's own application. Its launcher would listen on every interface."""

import kserve
import network
from hosting import host
from kserve.model_server import app
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.server import RESTServer


class Network(kserve.Model):
    def get_input_types(self):
        return [{"name": "pixels", "datatype": "FP32", "shape": [-1, *network.SHAPE]}]

    def get_output_types(self):
        return [{"name": "logits", "datatype": "FP32", "shape": [-1, network.CLASSES]}]

    def predict(self, payload, headers=None):
        logits = network.logits(payload.inputs[0].as_numpy())
        output = kserve.InferOutput("logits", list(logits.shape), "FP32", logits)
        return kserve.InferResponse(
            payload.id or "",
            self.name,
            [output],
            use_binary_outputs=payload.use_binary_outputs,
            requested_outputs=payload.request_outputs,
        )


model, models = Network("network"), kserve.ModelRepository()
model.load()
models.update(model)
RESTServer(app, DataPlane(models), ModelRepositoryExtension(models), 0).create_application()
host(app)
