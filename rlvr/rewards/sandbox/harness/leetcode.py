"""LeetCode's linked lists and trees, and its way of calling a solution on a test that is written in JSON.

This runs in the solution's process, so it decides no verdict.
"""

from __future__ import annotations

TYPE_CHECKING = False  # Type checkers honour the name, and this spares the import of `typing`.
if TYPE_CHECKING:
    from typing import Any


class ListNode:
    """A node of a linked list. A test writes the list as its values."""

    def __init__(self, val: Any = 0, next: ListNode | None = None) -> None:
        self.val = val
        self.next = next


class TreeNode:
    """A node of a binary tree. A test writes the tree level by level, with null for a missing child."""

    def __init__(self, val: Any = 0, left: TreeNode | None = None, right: TreeNode | None = None) -> None:
        self.val = val
        self.left = left
        self.right = right


def call_on_json(function: Any, /, *arguments: Any) -> Any:
    """Call a function on a test's arguments, and return its result as a test writes it.

    A list becomes nodes where the parameter is annotated as such. A method that is annotated `-> None`
    works in place, so its result is its first argument.
    """
    annotations = getattr(function, "__annotations__", {})
    returns = str(annotations.get("return", ""))
    works_in_place = returns == "None" and hasattr(function, "__self__")
    if not works_in_place and not _names_a_node(str(annotations)):
        return function(*arguments)

    import inspect  # Only here, since every test would wait for the import.

    scope = inspect.unwrap(function).__globals__
    converted = list(arguments)
    parameters = list(inspect.signature(function).parameters.values())
    for index, parameter in enumerate(parameters[: len(arguments)]):
        converted[index] = _to_nodes(arguments[index], str(parameter.annotation), scope)

    result = function(*converted)
    if works_in_place and result is None and arguments and isinstance(arguments[0], list):
        result = converted[0]
        returns = str(parameters[0].annotation)

    # LeetCode writes no node as []. A test that has null for it in its arguments has that in its result too.
    none_is_empty = _names_a_node(returns) and None not in arguments
    return _from_nodes(result, none_is_empty=none_is_empty)


def _names_a_node(annotation: str) -> bool:
    """Tell whether an annotation is of nodes, or of a list of them."""
    return "ListNode" in annotation or "TreeNode" in annotation


def _to_nodes(value: Any, annotation: str, scope: dict[str, Any]) -> Any:
    """Build what an annotation asks for. A class of the program's own, in `scope`, beats ours."""
    if not isinstance(value, list) or not _names_a_node(annotation):
        return value

    _, is_list, item_annotation = annotation.replace("List[", "list[").partition("list[")
    if is_list:
        return [_to_nodes(item, item_annotation, scope) for item in value]
    if "ListNode" in annotation:
        return _linked_list(value, scope.get("ListNode", ListNode))
    return _tree(value, scope.get("TreeNode", TreeNode))


def _linked_list(values: list[Any], node_class: Any) -> Any:
    """Link values, and return the first node."""
    head = None
    for value in reversed(values):
        node = node_class(value)
        node.next = head
        head = node
    return head


def _tree(values: list[Any], node_class: Any) -> Any:
    """Build a tree from its levels, and return the root."""
    nodes = [None if value is None else node_class(value) for value in values]
    children = iter(nodes[1:])
    for node in nodes:
        if node is not None:
            node.left = next(children, None)
            node.right = next(children, None)
    return nodes[0] if nodes else None


def _from_nodes(value: Any, *, none_is_empty: bool) -> Any:
    """Write the nodes in a result as lists. They are told by name, since the class may be the program's."""
    if value is None and none_is_empty:
        return []
    if isinstance(value, list):
        return [_from_nodes(item, none_is_empty=none_is_empty) for item in value]
    if type(value).__name__ == "ListNode":
        return _list_values(value)
    if type(value).__name__ == "TreeNode":
        return _tree_values(value)
    return value


def _list_values(node: Any) -> list[Any]:
    """Undo `_linked_list`."""
    values = []
    while node is not None:
        values.append(node.val)
        node = node.next
    return values


def _tree_values(root: Any) -> list[Any]:
    """Undo `_tree`."""
    nodes = [root]
    for node in nodes:  # The list grows as it is read, which makes it a queue.
        if node is not None:
            nodes.extend([node.left, node.right])
    while nodes[-1] is None:
        nodes.pop()
    return [None if node is None else node.val for node in nodes]
