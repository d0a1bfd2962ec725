statement ok
CREATE TABLE sales (id INT, item BIGINT, day DATE, channel CHAR(4), price DECIMAL(7,2), weight DOUBLE) STORED AS ${format};
INSERT INTO sales VALUES
  (1, 10, '2024-01-01', 'web', 1.50, 0.5), (2, 10, '2024-01-02', 'shop', 2.25, -0.0), (3, 20, '2024-01-02', 'web', 10, 0.0),
  (4, 30, '2024-02-01', 'web', NULL, 2), (5, NULL, NULL, NULL, 4, NULL), (6, 20, '2024-02-01', 'shop', 0.25, 2),
  (7, 9000000000000000000, '2024-01-01', 'shop', 7, 1);
CREATE TABLE items (item INT, name STRING, kind VARCHAR(5), price DECIMAL(9,3), added STRING) STORED AS ${format};
INSERT INTO items VALUES
  (10, 'pen', 'small', 1.5, '2024-01-01'), (20, 'desk', 'large', 10, '2024-1-2'), (20, 'table', 'large', 0.25, NULL),
  (40, 'lamp', NULL, 4, '2024-03-01'), (NULL, '', 'small', NULL, '2024-02-01')
