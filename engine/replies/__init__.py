"""How models write reasoning and tool calls: one table, read by a parser and by grammars."""
