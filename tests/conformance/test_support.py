from tests.corpus import CHECKOUT
from workbench.conformance.support import operators_page


def test_the_operator_page_is_current():
    page = (CHECKOUT / "docs/operators.md").read_text("utf-8")
    assert page == operators_page(), "Run: python -m workbench.conformance.support docs/operators.md"
