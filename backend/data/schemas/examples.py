"""What a row means, once it is known which field plays which part."""

from trainwright.backend.data.schemas.chats import Chat, Pair
from trainwright.backend.data.schemas.labelled import Labelled, Tagged

Example = Chat | Pair | Labelled | Tagged | str | list[int]


def has_empty_request(example: Example) -> bool:
    chat = example.chosen if isinstance(example, Pair) else example
    return isinstance(chat, Chat) and any(
        message["role"] == "user" and not message["content"].strip() for message in chat.messages
    )
