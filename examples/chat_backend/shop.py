"""The shop's tool, which the workers load."""

from worker import CallContext, tool


@tool(approval=True)
def refund(order: int, context: CallContext) -> str:
    """Refund an order."""
    return f"Order {order} of customer {context.user} is refunded."
