from scl_hf.compat.attention_name import attention_implementation
from tests import tiny


def test_the_name_follows_the_public_setter():
    model = tiny.backbone()
    assert attention_implementation(model.config) == "sdpa"
    model.set_attn_implementation("eager")
    assert attention_implementation(model.config) == "eager"
