"""Ready-made models. Each function returns a layer."""

from jaxnet.models.classifiers import cnn, lenet, mlp
from jaxnet.models.families.bert import bert
from jaxnet.models.families.llama import llama
from jaxnet.models.families.vit import vit
from jaxnet.models.importing import pretrained
from jaxnet.models.language import gpt, lstm
from jaxnet.models.publishing import save_pretrained
from jaxnet.models.resnets import resnet
from jaxnet.models.sampling import sample
from jaxnet.models.splitting import tensor_parallel
from jaxnet.models.text.answering import answers
from jaxnet.models.text.buckets import trim
from jaxnet.models.text.tokenizing import Tokenizer, tokenizer

__all__ = [
    "Tokenizer",
    "answers",
    "bert",
    "cnn",
    "gpt",
    "lenet",
    "llama",
    "lstm",
    "mlp",
    "pretrained",
    "resnet",
    "sample",
    "save_pretrained",
    "tensor_parallel",
    "tokenizer",
    "trim",
    "vit",
]
