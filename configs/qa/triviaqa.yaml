# TriviaQA, closed-book.
model:
  class_path: QuestionAnswering
data:
  class_path: TriviaQA
