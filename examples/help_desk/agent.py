"""A front agent with two specialists. Only the billing agent's prompt is weak."""

from google.adk.agents import LlmAgent

from .simulated import SimulatedDesk

billing = LlmAgent(
    name="billing",
    description="Handles invoices, refunds and cards.",
    instruction="Answer questions about billing.",
)
shipping = LlmAgent(
    name="shipping",
    description="Handles parcels and couriers.",
    instruction=(
        "Answer questions about shipping.\n"
        'On "parcel", say: Parcels arrive within three days.\n'
        'On "courier", say: The courier calls before noon.'
    ),
)
root_agent = LlmAgent(
    name="front",
    model=SimulatedDesk(),
    instruction=(
        "Hand each question to a specialist.\n"
        "Hand invoice, refund, card to billing.\n"
        "Hand parcel, courier to shipping."
    ),
    sub_agents=[billing, shipping],
)
